//! Each traced process's libraries, read again only when they may have changed. PyTorch has a
//! thousand mappings, and listing them holds up its own.

use std::rc::Rc;

use commprobe_host::code::Code;
use commprobe_host::untrusted;
use rustc_hash::FxHashMap;

/// The kilobytes of a process's libraries, and those that it has pinned for a device.
type Sizes = [Option<u64>; 2];

#[derive(Default)]
pub struct CodeCache(FxHashMap<u32, (Sizes, Rc<Code>)>);

impl CodeCache {
    pub fn get(&mut self, pid: u32) -> Option<Rc<Code>> {
        let sizes = untrusted::status(pid).map_or([None; 2], |it| [it.vmlib, it.vmpin]);
        // One with libibverbs may open a device at any time.
        let known = self.0.get(&pid).filter(|(before, code)| {
            *before == sizes && sizes[0].is_some() && !code.has_libibverbs()
        });
        if let Some((_, code)) = known {
            return Some(code.clone());
        }
        let code = Rc::new(Code::of(pid)?);
        self.0.insert(pid, (sizes, code.clone()));
        Some(code)
    }

    /// For a process that has ended, or runs another program.
    pub fn forget(&mut self, pid: u32) {
        self.0.remove(&pid);
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;

    #[test]
    #[allow(unsafe_code)]
    fn a_new_library_is_seen_at_once() {
        let (mut cache, pid) = (CodeCache::default(), std::process::id());
        let before = cache.get(pid).unwrap().maps().len();
        let file = File::open("/bin/sh").unwrap();
        // SAFETY: nothing changes the file, and the mapping is never read.
        let _mapping = unsafe { memmap2::MmapOptions::new().map_exec(&file) }.unwrap();
        assert_eq!(cache.get(pid).unwrap().maps().len(), before + 1);
    }
}
