//! commprobe runs some of its jobs in processes of their own, through `commprobe internal`.

use std::os::unix::process::CommandExt;
use std::process::Command;

/// Runs this very binary, even if its file has since been replaced or is out of the user's reach.
pub fn itself() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("commprobe");
    command
}

pub fn command(job: &str) -> Command {
    let mut command = itself();
    command.args(["internal", job]);
    command
}

/// Names the calling thread for `top` and for the report.
pub fn name_thread(name: &str) {
    if let Ok(name) = std::ffi::CString::new(name) {
        let _ = nix::sys::prctl::set_name(&name);
    }
}
