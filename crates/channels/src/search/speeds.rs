//! The speeds that NCCL tries for a channel, from the highest.

use commprobe_topology::nccl::Rate;

macro_rules! gb_s {
    ($($speed:literal)*) => { const { &[$(Rate(($speed as f64 * 1e3 + 0.5) as u32)),*] } };
}

pub fn tried(sm: u32, spans_hosts: bool) -> &'static [Rate] {
    match (sm, spans_hosts) {
        (..90, false) => gb_s![40 30 20 18 15 12 10 9 7 6 5 4 3],
        (..90, true) => gb_s![48 30 28 24 20 18 15 12 10 9 7 6 5 4 3 2.4 1.2 0.24 0.12],
        (90..100, false) => gb_s![60 50 40 30 24 20 15 12 11 6 3],
        (90..100, true) => gb_s![48 45 42 40 30 24 22 20 17.5 15 12 6 3 2.4 1.2 0.24 0.12],
        (100.., false) => gb_s![90 80 70 60 50 45 40 30 24 20 19 18],
        (100.., true) => gb_s![96 80 48 45.1 42 40 30 24 22 20 17.5 15 12 6 3 2.4 1.2 0.24 0.12],
    }
}
