//! Processes that compete with a job.

use std::ffi::CString;
use std::net::UdpSocket;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::process::{Group, pin};

#[derive(clap::Subcommand)]
pub enum Disturber {
    /// Works and rests in turn
    Busy { name: String, cpu: usize, work_us: u64, rest_us: u64 },
    /// Sends datagrams to itself over loopback
    Flood { cpu: usize },
}

impl Disturber {
    pub fn start(&self) -> Result<Group> {
        let words = match self {
            Self::Busy { name, cpu, work_us, rest_us } => {
                format!("busy {name} {cpu} {work_us} {rest_us}")
            }
            Self::Flood { cpu } => format!("flood {cpu}"),
        };
        Group::start(Command::new(std::env::current_exe()?).arg("internal").args(words.split(' ')))
    }

    pub fn run(self) -> Result<()> {
        match self {
            Self::Busy { name, cpu, work_us, rest_us } => {
                nix::sys::prctl::set_name(&CString::new(name)?)?;
                pin(0, cpu)?;
                loop {
                    let start = Instant::now();
                    while start.elapsed() < Duration::from_micros(work_us) {}
                    std::thread::sleep(Duration::from_micros(rest_us));
                }
            }
            Self::Flood { cpu } => {
                pin(0, cpu)?;
                let socket = UdpSocket::bind("127.0.0.1:0")?;
                socket.connect(socket.local_addr()?)?;
                loop {
                    socket.send(&[0; 64])?;
                }
            }
        }
    }
}
