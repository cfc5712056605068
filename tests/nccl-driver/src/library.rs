//! NVIDIA's own library, with the symbols that it keeps and does not export.

use std::collections::HashMap;
use std::fs::File;
use std::mem::transmute;
use std::path::Path;

use object::{Object, ObjectSymbol};

pub struct Nccl {
    addresses: HashMap<String, u64>,
    /// Such as 22705.
    pub release: i32,
}

pub fn out<T>(place: &mut T) -> u64 {
    std::ptr::from_mut(place) as u64
}

/// Every function takes integers and pointers, and ignores those that it does not have.
#[track_caller]
pub fn call(address: u64, arguments: &[u64]) {
    type Function = extern "C" fn(u64, u64, u64, u64, u64, u64, u64, u64) -> i32;
    let [a, b, c, d, e, f, g, h] =
        std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    let result = unsafe { transmute::<u64, Function>(address) }(a, b, c, d, e, f, g, h);
    assert_eq!(result, 0, "NCCL's function failed");
}

impl Nccl {
    pub fn load(path: &Path) -> Self {
        let bytes = unsafe { memmap2::Mmap::map(&File::open(path).unwrap()) }.unwrap();
        let file = object::File::parse(&*bytes).unwrap();
        let named =
            file.symbols().filter_map(|symbol| Some((symbol.name().ok()?, symbol.address())));
        let wanted = named.filter(|pair| {
            pair.0.starts_with("nccl")
                || ["ncclTopo", "ncclProfiler"].iter().any(|part| pair.0.contains(part))
        });
        let mut addresses: HashMap<_, _> =
            wanted.map(|(name, value)| (name.to_owned(), value)).collect();
        let library = Box::leak(Box::new(unsafe { libloading::Library::new(path) }.unwrap()));
        let get_version: extern "C" fn(&mut i32) -> i32 =
            *unsafe { library.get("ncclGetVersion") }.unwrap();
        let base = get_version as usize as u64 - addresses["ncclGetVersion"];
        addresses.values_mut().for_each(|value| *value += base);
        let mut release = 0;
        get_version(&mut release);
        Self { addresses, release }
    }

    pub fn address(&self, symbol: &str) -> u64 {
        self.addresses[symbol]
    }

    /// Calls a C++ function, whatever its parameters' types.
    #[track_caller]
    pub fn call(&self, name: &str, arguments: &[u64]) {
        let mangled = format!("_Z{}{name}", name.len());
        let mut symbols = self.addresses.iter();
        call(
            *symbols.find(|pair| pair.0.starts_with(&mangled) && !pair.0.contains('.')).unwrap().1,
            arguments,
        );
    }
}
