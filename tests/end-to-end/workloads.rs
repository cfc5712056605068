//! Small jobs to trace. The test binary becomes one when `WORKLOAD` names it.

use std::ffi::CString;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use crate::support::{Background, Scratch, pin};

const VARIABLE: &str = "WORKLOAD";

pub fn command(scratch: &Scratch, workload: &str) -> Command {
    let mut command = scratch.program(std::env::current_exe().unwrap(), "");
    command.env(VARIABLE, workload);
    command
}

/// A busy loop on one CPU, under this name.
pub fn spinner(scratch: &Scratch, name: &str, cpu: usize) -> Background {
    let spinner = Background::start(command(scratch, "spin").arg(name));
    pin(spinner.descendant(name), cpu);
    spinner
}

/// Rests and then works, over and over. `pattern` is the microseconds of work and of rest, and how
/// often. It takes the CPU as soon as it wakes.
pub fn bursts(scratch: &Scratch, name: &str, cpu: usize, pattern: &str) -> Background {
    let task = Background::start(
        command(scratch, "bursts").args([name, &cpu.to_string()]).args(pattern.split(' ')),
    );
    task.descendant(name);
    task
}

#[allow(unsafe_code)]
fn work_in_bursts(name: &str, [cpu, work_us, rest_us, count]: [u64; 4]) -> ! {
    pin(0, cpu as usize);
    let lowest = libc::sched_param { sched_priority: 1 };
    // SAFETY: the parameter outlives the call.
    assert_eq!(unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &lowest) }, 0);
    nix::sys::prctl::set_name(&CString::new(name).unwrap()).unwrap();
    for _ in 0..count {
        std::thread::sleep(Duration::from_micros(rest_us));
        let start = Instant::now();
        while start.elapsed() < Duration::from_micros(work_us) {}
    }
    loop {
        std::thread::park();
    }
}

/// Takes all further memory from one node.
#[allow(unsafe_code)]
fn bind_memory(node: u32, flags: i32) {
    let nodes = 1u64 << node;
    // SAFETY: the mask outlives the call, and has the bits that are passed.
    let result = unsafe {
        libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_BIND | flags, &raw const nodes, 64)
    };
    assert_eq!(result, 0);
}

/// Fills memory on CPU 0's node, and then touches it for ever. NUMA balancing cannot migrate it if
/// it is bound.
fn touch_memory(is_bound: bool) -> ! {
    pin(0, 0);
    if is_bound {
        bind_memory(0, libc::MPOL_F_NUMA_BALANCING);
    }
    let mut memory = vec![1u8; 32 << 20];
    nix::sys::prctl::set_name(c"touching").unwrap();
    loop {
        memory.iter_mut().step_by(4096).for_each(|byte| *byte ^= 1);
        std::hint::black_box(&mut memory);
    }
}

/// Sets a seccomp filter that kills the process for this system call.
#[allow(unsafe_code)]
fn die_at(call: u32) {
    let instruction = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        instruction(libc::BPF_JMP | libc::BPF_JEQ, 1, call),
        instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_KILL_PROCESS),
        instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program is as long as it says, and outlives the call.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, 2u64, &program) }, 0);
}

pub fn run_if_asked() {
    let Ok(workload) = std::env::var(VARIABLE) else { return };
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match workload.as_str() {
        "spin" | "yield" => {
            nix::sys::prctl::set_name(&CString::new(arguments[0].as_str()).unwrap()).unwrap();
            loop {
                if workload == "yield" { std::thread::yield_now() } else { std::hint::spin_loop() }
            }
        }
        "bursts" => {
            work_in_bursts(&arguments[0], [1, 2, 3, 4].map(|at| arguments[at].parse().unwrap()))
        }
        "bind" => {
            bind_memory(arguments[0].parse().unwrap(), 0);
            panic!("{}", Command::new(&arguments[1]).args(&arguments[2..]).exec());
        }
        "filter" => {
            die_at(arguments[0].parse().unwrap());
            panic!("{}", Command::new(&arguments[1]).args(&arguments[2..]).exec());
        }
        "flood" => {
            pin(0, arguments[0].parse().unwrap());
            let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
            socket.connect(socket.local_addr().unwrap()).unwrap();
            loop {
                socket.send(&[0; 64]).unwrap();
            }
        }
        "touch" => touch_memory(arguments[0] == "bound"),
        other => panic!("no workload {other}"),
    }
}
