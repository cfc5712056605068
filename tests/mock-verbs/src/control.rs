//! The exported functions: devices, memory, and making and connecting queues.

use std::ffi::{CStr, c_char};
use std::mem::transmute;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use commprobe_abi::Plain;
use commprobe_abi::verbs::{self, Address, Context, Device, Mr, QpAttr, QpInitAttrEx};

use crate::entries;
use crate::fabric::{Cq, Nic, Qp};
use crate::port::Port;

const DEVICES: [&str; 4] = ["mock_0", "mock_1", "null_0", "fast_0"];

fn leaked<T>(value: T) -> Address {
    Box::into_raw(Box::new(value)) as Address
}

fn name_of(device: &Device) -> &str {
    CStr::from_bytes_until_nul(&device.name).unwrap().to_str().unwrap()
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_device_list(count: Option<&mut i32>) -> Address {
    let devices = DEVICES.map(|name| {
        // The real struct goes on with paths, which the zeros leave empty.
        let mut device = [Device::zeroed(); 8];
        device[0].name[..name.len()].copy_from_slice(name.as_bytes());
        leaked(device)
    });
    count.into_iter().for_each(|count| *count = DEVICES.len() as i32);
    leaked([devices[0], devices[1], devices[2], devices[3], 0])
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_device_name(device: &Device) -> *const c_char {
    device.name.as_ptr().cast()
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_open_device(device: &'static Device) -> Address {
    let name = name_of(device);
    let [post_send, post_recv, poll_cq] = match name {
        "null_0" => [entries::null_post_send, entries::null_post_recv, entries::null_poll_cq],
        _ => [entries::post_send, entries::post_recv, entries::poll_cq],
    }
    .map(|entry| entry as usize as Address);
    let context = Context {
        device: device.address(),
        post_send,
        post_recv,
        poll_cq,
        cmd_fd: -1,
        ..Plain::zeroed()
    };
    let lid = DEVICES.iter().position(|known| *known == name).unwrap() as u16 + 1;
    let port = if name == "fast_0" { Port::interleaving() } else { Port::in_order() };
    let is_hidden = std::env::var("MOCK_HIDDEN").is_ok_and(|hidden| hidden == name);
    leaked(Nic { context, lid, is_hidden, port })
}

trait Addressed {
    fn address(&self) -> Address {
        std::ptr::from_ref(self).cast::<u8>() as Address
    }
}

impl<T> Addressed for T {}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_device(nic: &Nic, attributes: &mut [u8; 232]) -> i32 {
    const SYS_IMAGE_GUID: usize = 72;
    const MAX_QP: usize = 108;
    const PHYS_PORT_CNT: usize = 227;
    *attributes = [0; _];
    (attributes[SYS_IMAGE_GUID], attributes[MAX_QP + 2], attributes[PHYS_PORT_CNT]) =
        (nic.lid as u8, 1, 1);
    0
}

/// An active InfiniBand port, 4X EDR.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_port(nic: &Nic, _port: u8, attributes: &mut [u8; 48]) -> i32 {
    *attributes = [0; _];
    for (offset, value) in
        [(0, 4), (4, 5), (8, 5), (12, 1), (32, 1), (34, nic.lid as u8), (43, 2), (44, 32), (46, 1)]
    {
        attributes[offset] = value;
    }
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_gid(nic: &Nic, _port: u8, _index: i32, gid: &mut [u8; 16]) -> i32 {
    *gid = (0xfe80 << 112 | u128::from(nic.lid)).to_be_bytes();
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_alloc_pd(context: Address) -> Address {
    leaked([context, 0])
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_reg_mr(pd: &Address, addr: Address, length: u64, _access: u32) -> Address {
    leaked(Mr { context: *pd, pd: pd.address(), addr, length, lkey: 1, rkey: 1, ..Plain::zeroed() })
}

/// Failing as for a bad descriptor tells NCCL that GPUDirect works, so it flushes.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_reg_dmabuf_mr() -> Address {
    unsafe { *libc::__errno_location() = libc::EBADF };
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_create_cq(context: Address) -> Address {
    leaked(Cq::new(context))
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_create_qp(pd: &Address, attributes: &QpInitAttrEx) -> Address {
    static NUMBERS: AtomicU32 = AtomicU32::new(100);
    let (send_cq, recv_cq, qp_type) = (attributes.send_cq, attributes.recv_cq, attributes.qp_type);
    let qp_num = NUMBERS.fetch_add(1, Relaxed);
    Qp::create(verbs::Qp {
        context: *pd,
        pd: pd.address(),
        send_cq,
        recv_cq,
        qp_num,
        qp_type,
        ..Plain::zeroed()
    })
    .address()
}

/// Calls back through the dynamic linker, as a provider does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_modify_qp(qp: *mut Qp, attributes: &QpAttr, mask: u32) -> i32 {
    unsafe {
        let hook = libc::dlsym(libc::RTLD_DEFAULT, c"ibv_cmd_modify_qp".as_ptr());
        if !hook.is_null() && !(*qp).nic().is_hidden {
            let hook = transmute::<
                *mut libc::c_void,
                extern "C" fn(*mut Qp, &QpAttr, u32, u64, u64) -> i32,
            >(hook);
            assert_eq!(hook(qp, attributes, mask, 11, 22), 0);
        }
        if mask & verbs::QP_DEST_QPN != 0 {
            (*qp).peer_number.store(attributes.dest_qp_num, Relaxed);
        }
        (*qp).public.state = attributes.qp_state;
    }
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_qp(qp: Address) -> i32 {
    unsafe {
        let hook = libc::dlsym(libc::RTLD_DEFAULT, c"ibv_cmd_destroy_qp".as_ptr());
        transmute::<*mut libc::c_void, Option<extern "C" fn(Address) -> i32>>(hook)
            .map_or(0, |hook| hook(qp))
    }
}

/// Checks that the private arguments came through.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_cmd_modify_qp(
    _qp: Address,
    _attributes: Address,
    _mask: u32,
    a: u64,
    b: u64,
) -> i32 {
    i32::from((a, b) != (11, 22))
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_async_event() -> i32 {
    loop {
        std::thread::park();
    }
}

macro_rules! returning_zero {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name() -> u64 {
            0
        }
    )*};
}

returning_zero!(
    ibv_ack_async_event ibv_close_device ibv_create_ah ibv_create_srq ibv_dealloc_pd ibv_dereg_mr
    ibv_destroy_ah ibv_destroy_cq ibv_cmd_destroy_qp ibv_destroy_srq ibv_event_type_str ibv_fork_init
    ibv_free_device_list ibv_qp_to_qp_ex ibv_query_pkey ibv_query_qp
);
