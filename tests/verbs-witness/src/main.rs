//! An ordinary verbs program, linked against libibverbs through `rdma-sys`.
//!
//! `layout` checks commprobe's verbs structs against the system's. `classic` and `extended` send
//! traffic between two queue pairs through that API, and print the transfers and bytes sent.

mod layout;
mod loopback;
mod traffic;

fn main() {
    let sent = match std::env::args().nth(1).as_deref() {
        Some("layout") => return println!("{}", layout::check()),
        Some("classic") => traffic::classic(),
        Some("extended") => traffic::extended(),
        _ => panic!("usage: verbs-witness layout|classic|extended"),
    };
    println!("{} {}", sent.transfers, sent.bytes);
}
