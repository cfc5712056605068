//! What NCCL would find in a job's surroundings: its variables, configuration files and devices.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use commprobe_formats::{nccl_xml, text};
use commprobe_topology::Topology;
use commprobe_topology::nccl::Settings;

use super::untrusted;
use crate::process::{self, Environment};
use crate::sysfs::Folder;

/// Where NCCL looks when `NCCL_TOPO_FILE` is not set.
const DEFAULT_TOPOLOGY_FILE: &str = "/var/run/nvidia-topologyd/virtualTopology.xml";

pub struct Job {
    pub settings: Settings,
    /// Where its `/` is.
    root: PathBuf,
    working_folder: PathBuf,
    /// A file that the user names may be outside a copy of a host.
    may_leave_root: bool,
}

impl Job {
    /// A job that would be started with commprobe's own environment, on the host at `root`.
    pub fn from_this_shell(root: &Path) -> Self {
        Self {
            may_leave_root: true,
            ..Self::new(std::env::vars_os(), root.to_owned(), PathBuf::new())
        }
    }

    /// Its environment is the one that it was started with.
    pub fn running(pid: u32) -> Result<Self> {
        process::process_of(pid)?;
        let variables = Environment::of(pid).with_context(|| {
            format!(
                "cannot read the environment of process {pid}: run this as its user, or with sudo"
            )
        })?;
        let own = Folder(format!("/proc/{pid}").into());
        let mut job = Self::new(variables.iter(), own.0.join("root"), own.0.join("cwd"));
        let ranges = untrusted::status(pid).and_then(|status| status.cpus_allowed_list);
        job.settings.allowed_cpus = ranges.map(|ranges| {
            ranges.into_iter().flat_map(|(first, last)| first as u16..=last as u16).collect()
        });
        let minors: Vec<_> = own.join("root/dev").numbered("nvidia").map(|entry| entry.0).collect();
        job.settings.gpu_minors = Some(minors).filter(|minors| !minors.is_empty());
        Ok(job)
    }

    fn new<T: AsRef<std::ffi::OsStr>>(
        environment: impl IntoIterator<Item = (T, T)>,
        root: PathBuf,
        working_folder: PathBuf,
    ) -> Self {
        let lossy = |text: T| text.as_ref().to_string_lossy().into_owned();
        let environment: BTreeMap<_, _> =
            environment.into_iter().map(|(name, value)| (lossy(name), lossy(value))).collect();
        let mut job =
            Self { settings: Settings::default(), root, working_folder, may_leave_root: false };
        let in_home = || Some(format!("{}/.nccl.conf", environment.get("HOME")?));
        let files = [
            Some("/etc/nccl.conf".to_owned()),
            environment.get("NCCL_CONF_FILE").cloned().or_else(in_home),
        ];
        let texts: Vec<_> = files.iter().flatten().filter_map(|file| job.read(file)).collect();
        let texts: Vec<_> = texts.iter().map(|bytes| String::from_utf8_lossy(bytes)).collect();
        let configured =
            texts.iter().flat_map(|text| text.lines()).filter_map(|line| line.split_once('='));
        let set = environment.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        job.settings = Settings::from_variables(configured.chain(set));
        job
    }

    fn read(&self, path: &str) -> Option<Vec<u8>> {
        let inside = match path.starts_with('/') {
            true => untrusted::pin_inside(&self.root, path.as_ref()),
            false => untrusted::pin(&self.working_folder.join(path)),
        };
        let is_named = self.may_leave_root && self.settings.get("NCCL_TOPO_FILE") == Some(path);
        let outside = is_named.then(|| untrusted::pin(path.as_ref())).flatten();
        let file = inside.iter().chain(&outside).find_map(untrusted::open)?;
        text::read_limited(file, commprobe_formats::TOPOLOGY_LIMIT_MIB).ok()
    }

    /// The host as NCCL would see it, which a topology file changes.
    pub fn view_of(&self, host: &Topology) -> Result<Topology> {
        let named = self.settings.get("NCCL_TOPO_FILE").filter(|path| !path.is_empty());
        let path = named.unwrap_or(DEFAULT_TOPOLOGY_FILE);
        let bytes = match self.read(path) {
            None if named.is_none() => return Ok(host.clone()),
            bytes => bytes.context("it is not a readable file"),
        };
        let file = bytes.and_then(|bytes| nccl_xml::read(&text::decode(&bytes)?));
        Ok(host.overlaid_with(
            &file.with_context(|| format!("cannot use NCCL's topology file {path}"))?,
        ))
    }
}
