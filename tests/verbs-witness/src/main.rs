//! An ordinary verbs program, linked against libibverbs through `rdma-sys`.
//!
//! `layout` checks commprobe's verbs structs against the system's. `classic` and `extended` send
//! traffic between two queue pairs through that API, and print the transfers and bytes sent.
//!
//! `later` and `failing` first write 7 bytes at a time, until the file `go` exists. `later` then sends
//! that traffic, on old and on new queue pairs. `failing` writes with a wrong key, and waits for ever.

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
        _ => panic!("usage: verbs-witness layout|classic|extended|later|failing"),
    };
    let sum = |pick: fn(&traffic::Sent) -> u64| all.iter().map(pick).sum::<u64>();
    println!("{} {}", sum(|it| it.transfers), sum(|it| it.bytes));
}
