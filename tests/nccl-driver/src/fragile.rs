//! A job that notices if a thread's registers, `errno`, signals or waits are disturbed.
//!
//! It makes transfers until the file `go` exists. It then makes 1,000 on a queue pair that has been
//! idle from the start, and 500 on a new one.

use std::io::Read;
use std::mem::zeroed;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;
use std::{ptr, thread};

use crate::calls::Connection;

#[derive(clap::Args)]
pub struct Options {
    /// Also have threads in the calls that fail with EINTR at any stop. Else its only thread spins
    #[arg(long)]
    waiters: bool,
}

/// Spins with a value in vector registers and in the red zone, and gives what is there afterwards.
#[cfg(target_arch = "x86_64")]
fn after_spinning(value: u64) -> [u64; 9] {
    let mut kept = [value; 9];
    unsafe {
        std::arch::asm!(
            "vbroadcastsd ymm1, qword ptr [{kept}]",
            "vmovapd ymm15, ymm1",
            "mov [rsp - 128], {value}",
            "2: dec {turns}",
            "jnz 2b",
            "vmovupd [{kept}], ymm1",
            "vmovupd [{kept} + 32], ymm15",
            "mov {value}, [rsp - 128]",
            "mov [{kept} + 64], {value}",
            "vzeroupper",
            kept = in(reg) &mut kept,
            value = inout(reg) value => _,
            turns = inout(reg) 200_000u64 => _,
            out("xmm1") _,
            out("xmm15") _,
        );
    }
    kept
}

#[cfg(not(target_arch = "x86_64"))]
fn after_spinning(value: u64) -> [u64; 9] {
    [value; 9]
}

/// The thread's mask and its alternate stack.
fn signal_state() -> (u64, usize, usize) {
    unsafe {
        let (mut mask, mut stack): (u64, libc::stack_t) = zeroed();
        libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_BLOCK, 0, &mut mask, 8);
        libc::sigaltstack(ptr::null(), &mut stack);
        (mask, stack.ss_sp as usize, stack.ss_size)
    }
}

fn start_waiters() {
    let on_thread = |wait: Box<dyn Fn() -> bool + Send>| {
        thread::spawn(move || {
            while wait() {}
            eprintln!("a wait failed: {}", std::io::Error::last_os_error());
            std::process::abort()
        })
    };
    // The second is often found running, just before its call.
    for limit_ms in [-1, 1] {
        let set = unsafe { libc::epoll_create1(0) };
        on_thread(Box::new(
            move || unsafe { libc::epoll_wait(set, &mut zeroed(), 1, limit_ms) } == 0,
        ));
    }
    let pair = UnixStream::pair().unwrap();
    pair.0.set_read_timeout(Some(Duration::from_secs(1000))).unwrap();
    on_thread(Box::new(move || (&pair.0).read(&mut [0]).is_ok() && pair.1.local_addr().is_ok()));
}

pub fn run(options: &Options) {
    let ([busy, idle], signals) = ([(); 2].map(|()| Connection::open()), signal_state());
    if options.waiters {
        start_waiters();
    }
    println!("ready");
    for round in (1..).take_while(|_| !Path::new("go").exists()) {
        busy.transfer(1);
        let errno = unsafe { libc::__errno_location() };
        unsafe { errno.write_volatile(77) };
        assert_eq!(after_spinning(round), [round; 9]);
        assert_eq!((unsafe { errno.read_volatile() }, signal_state()), (77, signals));
    }
    idle.transfer(1000);
    Connection::open().transfer(500);
}
