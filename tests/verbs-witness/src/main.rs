//! An ordinary verbs program, linked against libibverbs through `rdma-sys`.
//!
//! `layout` checks commprobe's verbs structs against the system's. `classic` and `extended` send
//! traffic between two queue pairs through that API, and print the transfers and bytes sent.
//!
//! `later` and `failing` first write 7 bytes at a time, until the file `go` exists. `later` then sends
//! that traffic, on old and on new queue pairs. `failing` writes with a wrong key, and waits for ever.
//!
//! `registering` writes for ever, and now and then tries to register a megabyte, which it can do without.

mod layout;
mod loopback;
mod traffic;

use std::path::Path;

use self::loopback::Loopback;

fn open(extended: bool) -> Loopback {
    unsafe { Loopback::open(extended) }
}

fn write_until_go() -> Loopback {
    let link = open(false);
    println!("ready");
    while !Path::new("go").exists() {
        assert_eq!(traffic::write(&link, link.mr.rkey), 0);
    }
    link
}

fn write_and_register() -> ! {
    let (link, mut buffer) = (open(false), vec![0u8; 1 << 20]);
    println!("ready");
    loop {
        (0..100).for_each(|_| assert_eq!(traffic::write(&link, link.mr.rkey), 0));
        unsafe {
            let region =
                rdma_sys::ibv_reg_mr(link.mr.pd, buffer.as_mut_ptr().cast(), buffer.len(), 7);
            if !region.is_null() {
                rdma_sys::ibv_dereg_mr(region);
            }
        }
    }
}

fn main() {
    let all = match std::env::args().nth(1).as_deref() {
        Some("layout") => return println!("{}", layout::check()),
        Some("classic") => vec![traffic::classic(&open(false))],
        Some("extended") => vec![traffic::extended(&open(true))],
        Some("later") => {
            let (old, _) = (open(true), write_until_go());
            vec![
                traffic::extended(&old),
                traffic::extended(&open(true)),
                traffic::classic(&open(false)),
            ]
        }
        Some("failing") => {
            assert_ne!(traffic::write(&write_until_go(), 0), 0);
            loop {
                std::thread::park();
            }
        }
        Some("registering") => write_and_register(),
        _ => panic!("usage: verbs-witness layout|classic|extended|later|failing|registering"),
    };
    let sum = |pick: fn(&traffic::Sent) -> u64| all.iter().map(pick).sum::<u64>();
    println!("{} {}", sum(|it| it.transfers), sum(|it| it.bytes));
}
