//! Decodes the next blocks while the caller works on the present one.

use std::io::{self, Read};
use std::sync::mpsc::{channel, sync_channel};
use std::thread;

use super::{Block, Reader};

const BLOCKS_AHEAD: usize = 2;

impl<R: Read + Send> Reader<R> {
    pub fn each_block(
        &mut self,
        mut visit: impl FnMut(&Block) -> io::Result<()>,
    ) -> io::Result<()> {
        let ((decoded, to_visit), (visited, to_reuse)) = (sync_channel(BLOCKS_AHEAD), channel());
        let decode = move || loop {
            let mut block = to_reuse.try_recv().unwrap_or_default();
            if !self.next_block(&mut block)? || decoded.send(block).is_err() {
                return Ok(());
            }
        };
        thread::scope(|scope| {
            let decoder = thread::Builder::new().spawn_scoped(scope, decode)?;
            for block in to_visit {
                visit(&block)?;
                let _ = visited.send(block);
            }
            decoder.join().unwrap_or_else(|_| Err(io::Error::other("the decoder failed")))
        })
    }
}
