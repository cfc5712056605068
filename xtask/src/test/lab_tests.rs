//! Shares the lab's tests among boots.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::{Options, THOROUGH, timed};
use crate::lab::{self, Kernel, Output};
use crate::shell::{Run, target};

/// It takes minutes, and matters most on the oldest kernel.
const DEFAULT_ATTACH: &str = "lab::attach::a_default_attach";
/// What a run that is not thorough checks on Linux 6.1.
const ON_6_1: [&str; 4] = [
    "lab::scheduler::migrations",
    "lab::stacks::",
    "lab::tcp::",
    "lab::verbs::built_in_ring_by_uprobe",
];
/// Lab tests in a module whose name ends so get a guest of their own, which has an IOMMU.
const WITH_IOMMU: &str = "_iommu::";
/// These run in two guests at once, which are wired together.
const IN_TWO_GUESTS: &str = "_two_guests::";
/// Few enough to keep two cores busy to the end, and enough to pay for a boot.
const TESTS_PER_BOOT: usize = 16;

pub fn plan(options: &Options, suite: &Path) -> Result<Vec<lab::Options>> {
    let listing = Command::new(suite).arg("--list").text()?;
    let all = listing.lines().filter_map(|line| line.strip_suffix(": test"));
    let names: Vec<_> = all
        .clone()
        .filter(|name| name.starts_with("lab::") && name.contains(&options.filter))
        .collect();
    let kernels = options.kernel.map_or(Kernel::ALL.to_vec(), |kernel| vec![kernel]);
    let timeout = Some(Duration::from_secs(if options.is_brief() { 1800 } else { 3600 }));
    let (program, mut boots) = (suite.to_string_lossy(), Vec::new());
    let is_on_6_1 = |name: &str| ON_6_1.iter().any(|start| name.starts_with(start));
    for kernel in kernels {
        let is_wanted = |name: &&&str| match kernel {
            _ if !options.is_brief() => true,
            Kernel::V5_10 => name.starts_with(DEFAULT_ATTACH),
            Kernel::V6_1 => is_on_6_1(name),
            Kernel::V6_12 => !name.starts_with(DEFAULT_ATTACH) && !is_on_6_1(name),
        };
        let mut by_machine = BTreeMap::<_, Vec<&str>>::new();
        for name in names.iter().filter(is_wanted) {
            let guests = 1 + u8::from(name.contains(IN_TWO_GUESTS));
            by_machine.entry((name.contains(WITH_IOMMU), guests)).or_default().push(name);
        }
        for ((iommu, guests), names) in by_machine {
            for chosen in names.chunks(TESTS_PER_BOOT) {
                let skipped = all.clone().filter(|name| !chosen.contains(name));
                // The variable turns a missing device or workload from a skip into a failure.
                let words = ["env", "COMMPROBE_LAB=1"].into_iter();
                let words = words.chain(options.thorough.then_some(THOROUGH));
                let words = words.chain([&*program, "--exact"]);
                let words = words.chain(skipped.flat_map(|name| ["--skip", name]));
                let command = words.map(String::from).collect();
                boots.push(lab::Options { kernel, timeout, iommu, guests, dev: true, command });
            }
        }
    }
    Ok(boots)
}

pub fn run(boot: lab::Options) -> Result<()> {
    let machine = match (boot.guests, boot.iommu) {
        (2, _) => " of two guests",
        (_, true) => " with an IOMMU",
        _ => "",
    };
    let version = boot.kernel.version();
    let title = format!("End-to-end tests in the lab{machine}, Linux {version}");
    let code = timed(&title, || lab::boot(&boot, &target().join("debug"), Output::AtEnd))?;
    ensure!(code == 0, "the tests on Linux {version} failed with exit code {code}");
    Ok(())
}
