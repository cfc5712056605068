//! libibverbs' exported functions.

use anyhow::{Context, Result};
use commprobe_abi::verbs::{Address, PortAttr, QpAttr, QpInitAttrEx};

type RegisterDmaBuf = unsafe extern "C" fn(Address, u64, usize, Address, i32, u32) -> Address;

macro_rules! functions {
    ($($name:ident: fn($($argument:ty),*) -> $result:ty;)*) => {
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
            /// Since rdma-core 34.
            pub reg_dmabuf_mr: Option<RegisterDmaBuf>,
            _loaded: libloading::Library,
        }

        impl Library {
            pub fn load() -> Result<Self> {
                // SAFETY: the library's constructors are harmless.
                let loaded = unsafe { libloading::Library::new("libibverbs.so.1") }
                    .context("cannot load libibverbs.so.1: install rdma-core")?;
                Ok(Self {
                    // SAFETY: the type is that of the symbol's default version.
                    $($name: *unsafe { loaded.get(concat!("ibv_", stringify!($name))) }?,)*
                    // SAFETY: as above.
                    reg_dmabuf_mr: unsafe { loaded.get("ibv_reg_dmabuf_mr") }.ok().map(|found| *found),
                    _loaded: loaded,
                })
            }
        }
    };
}

functions! {
    get_device_list: fn(&mut i32) -> Address;
    open_device: fn(Address) -> Address;
    alloc_pd: fn(Address) -> Address;
    query_port: fn(Address, u8, &mut PortAttr) -> i32;
    query_gid: fn(Address, u8, i32, &mut [u8; 16]) -> i32;
    reg_mr: fn(Address, Address, usize, u32) -> Address;
    create_cq: fn(Address, i32, Address, Address, i32) -> Address;
    create_qp: fn(Address, &mut QpInitAttrEx) -> Address;
    dereg_mr: fn(Address) -> i32;
    destroy_cq: fn(Address) -> i32;
    destroy_qp: fn(Address) -> i32;
    modify_qp: fn(Address, &mut QpAttr, u32) -> i32;
}
