//! The lab: a QEMU guest that sees this machine's files, and has the hardware that it lacks.

mod initramfs;
mod kernel;
mod machine;

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};

pub use self::kernel::Kernel;
use crate::shell::target;
use crate::{run, setup};

const MAX_BOOT: Duration = Duration::from_secs(120);
const QEMU_PACKAGE: &str = "qemu-system-x86";
const PACKAGES: &[&str] = &[
    "busybox-static",
    "ibverbs-providers",
    "ibverbs-utils",
    "iproute2",
    "kmod",
    "libfabric-bin",
    "pciutils",
    "numactl",
    "perftest",
    "ucx-utils",
    "xz-utils",
];

#[derive(clap::Args)]
pub struct Options {
    /// Which of Debian's kernels to boot
    #[arg(long, default_value = "6.12")]
    pub kernel: Kernel,
    /// Stop the guest after this long, with exit code 124 [default: 10m, or 8h for a shell]
    #[arg(long, value_parser = humantime::parse_duration)]
    pub timeout: Option<Duration>,
    /// Add an IOMMU, which also turns on ACS redirection
    #[arg(long)]
    pub iommu: bool,
    /// Run the command in two guests that are wired together, as ranks 0 and 1
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=2), requires = "command")]
    pub guests: u8,
    /// Use the dev build of commprobe, which compiles faster
    #[arg(long)]
    pub dev: bool,
    /// What to run, with commprobe on its PATH [default: a shell]
    #[arg(last = true)]
    pub command: Vec<String>,
}

pub fn install() -> Result<()> {
    // Older ones have not been tried with this machine.
    if machine::qemu_version().is_none_or(|version| version < (8, 1))
        && let Err(error) = setup::backport(QEMU_PACKAGE)
    {
        eprintln!("xtask: {error:#}. Taking the distribution's own QEMU");
        setup::packages(&[QEMU_PACKAGE])?;
    }
    setup::packages(PACKAGES)
}

pub fn run(options: &Options) -> Result<u8> {
    let binary = run::build(if options.dev { "dev" } else { "release" })?;
    boot(options, binary.parent().unwrap_or(&binary), Output::Live)
}

/// A running guest, which is stopped when this is dropped.
struct Guest {
    qemu: Child,
    scratch: PathBuf,
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.qemu.kill().and_then(|()| self.qemu.wait());
    }
}

/// Whether the first guest's output is shown as it comes, or in one piece at its end.
#[derive(Clone, Copy, PartialEq)]
pub enum Output {
    Live,
    AtEnd,
}

/// Every guest can write to it. It is emptied at each boot.
fn scratch_of(boot: u32, guest: u8) -> PathBuf {
    target().join("lab").join(format!("guest-{}-{boot}-{guest}", std::process::id()))
}

/// Runs the command in fresh guests with `programs` on their PATH, and gives its exit code.
pub fn boot(options: &Options, programs: &Path, output: Output) -> Result<u8> {
    static BOOTS: AtomicU32 = AtomicU32::new(0);
    install()?;
    let (installed, shared) = (options.kernel.install()?, target().join("lab"));
    let (interactive, mut guests) = (options.command.is_empty(), Vec::new());
    let boot = BOOTS.fetch_add(1, Ordering::Relaxed);
    for index in 0..options.guests {
        let scratch = scratch_of(boot, index);
        let _ = fs::remove_dir_all(&scratch);
        fs::create_dir_all(&scratch)?;
        let job = job(options, (boot, index), programs)?;
        initramfs::write(&scratch.join("initramfs"), &installed, &job)?;
        let mut qemu = machine::command(options, index, &installed.image, &shared, &scratch);
        if !interactive {
            qemu.stdin(Stdio::null());
        }
        if index > 0 || output == Output::AtEnd {
            qemu.stdout(File::create(scratch.join("output"))?);
        }
        guests.push(Guest { qemu: start(&mut qemu, &scratch.join("booted"))?, scratch });
    }
    guests.iter().try_for_each(|guest| fs::write(guest.scratch.join("go"), ""))?;
    let default_limit = Duration::from_secs(if interactive { 8 * 3600 } else { 600 });
    let mut code = 0;
    for (index, guest) in guests.iter_mut().enumerate() {
        if code == 0 {
            code = await_command(guest, options.timeout.unwrap_or(default_limit))?;
        }
        let printed = fs::read(guest.scratch.join("output")).unwrap_or_default();
        let printed = String::from_utf8_lossy(&printed);
        if index == 0 {
            print!("{printed}");
        } else if code != 0 {
            // The first guest often fails only because the second did.
            eprintln!("xtask: the second guest printed:\n{printed}");
        }
    }
    if code == 0 {
        guests.iter().try_for_each(|guest| fs::remove_dir_all(&guest.scratch))?;
    }
    Ok(code)
}

fn await_command(Guest { qemu, scratch }: &mut Guest, limit: Duration) -> Result<u8> {
    let console = scratch.join("console.log");
    if !waits_for(qemu, limit, || false)? {
        let limit = humantime::format_duration(limit);
        eprintln!("xtask: stopped the guest after {limit}; its log is {}", console.display());
        return Ok(124);
    }
    let code = fs::read_to_string(scratch.join("exit-code")).unwrap_or_default();
    let Ok(code) = code.trim().parse() else {
        io::copy(&mut File::open(&console)?, &mut io::stderr())?;
        bail!("the guest stopped before its command ended; its log is above");
    };
    Ok(code)
}

/// The script that the guest runs once its devices are up.
fn job(options: &Options, (boot, index): (u32, u8), programs: &Path) -> Result<initramfs::Job> {
    let scratch = &scratch_of(boot, index);
    let quote = |path: &Path| shell_words::quote(&path.to_string_lossy()).into_owned();
    let command = if options.command.is_empty() {
        "setsid --ctty --wait bash".to_owned()
    } else {
        // The port is a terminal, so a pipe stands between it and a command whose output is piped.
        let sink = if io::stdout().is_terminal() { "" } else { " 2>&1 | cat" };
        format!("stty -opost; {} </dev/null{sink}", shell_words::join(&options.command))
    };
    let ranks = match options.guests {
        1 => String::new(),
        guests => format!(
            "export RANK={index} WORLD_SIZE={guests} MASTER_ADDR=10.77.0.1 LAB_SHARED={}\n",
            quote(&scratch_of(boot, 0))
        ),
    };
    let script = format!(
        "set -o pipefail\nexport PATH={}:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin\n\
         cd {}\n{ranks}: >{}\nuntil [ -e {} ]; do sleep 0.2; done\n{command}\necho $? >{}\n",
        quote(programs),
        quote(&env::current_dir()?),
        quote(&scratch.join("booted")),
        quote(&scratch.join("go")),
        quote(&scratch.join("exit-code")),
    );
    let shared = quote(scratch.parent().unwrap_or(scratch));
    let settings =
        format!("shared={shared}\nexport guest={} guests={}\n", index + 1, options.guests);
    Ok(initramfs::Job { script, settings })
}

fn start(qemu: &mut Command, booted: &Path) -> Result<Child> {
    let mut guest = qemu.spawn().context("cannot start qemu-system-x86_64")?;
    ensure!(
        waits_for(&mut guest, MAX_BOOT, || booted.exists())?,
        "the guest does not boot; its log is in {}",
        booted.with_file_name("console.log").display()
    );
    Ok(guest)
}

/// Waits until the guest ends or `is_done`. Past `limit` it stops the guest, and gives false.
fn waits_for(guest: &mut Child, limit: Duration, is_done: impl Fn() -> bool) -> Result<bool> {
    let deadline = Instant::now() + limit;
    while guest.try_wait()?.is_none() && !is_done() {
        if Instant::now() > deadline {
            guest.kill()?;
            guest.wait()?;
            return Ok(false);
        }
        thread::sleep(Duration::from_millis(100));
    }
    Ok(true)
}
