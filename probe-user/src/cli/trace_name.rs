//! The name of a trace: `%h`, `%p` and `%r`, and a name of its own for each of a job's instances.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use commprobe_abi::launcher;
use commprobe_host::launcher::Task;

/// This process, among those that a launcher may have started with the same command line.
pub struct Instance {
    host: String,
    pid: u32,
    /// Absent without a launcher.
    rank: Option<u32>,
    task: Option<Task>,
}

impl Instance {
    pub fn this() -> Self {
        let host = nix::unistd::gethostname().unwrap_or_default();
        Self::new(&host.to_string_lossy(), std::process::id(), |name| std::env::var(name).ok())
    }

    fn new(host: &str, pid: u32, variable: impl Fn(&str) -> Option<String>) -> Self {
        let task = Task::find(&variable);
        let bare_rank = || launcher::rank(|name| variable(name)?.parse().ok()).map(|found| found.1);
        let rank = task.as_ref().map(|task| task.rank).or_else(bare_rank);
        Self { host: host.replace('/', "_"), pid, rank, task }
    }

    pub fn has_launcher(&self) -> bool {
        self.rank.is_some()
    }

    pub fn is_one_of_many(&self) -> bool {
        self.rank > Some(0) || self.task.as_ref().is_some_and(|task| task.ranks > 1)
    }

    fn is_alone_on_host(&self) -> bool {
        self.task.as_ref().is_some_and(|task| task.local_ranks == Some(1))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Byte(u8),
    Host,
    Pid,
    Rank,
}

/// What `-o` was given.
pub struct Pattern(Vec<Part>);

impl Pattern {
    pub fn new(name: &Path) -> Self {
        let name = name.as_os_str().as_bytes();
        let name = [name, if name.ends_with(b"/") { b"%h.trace" } else { b"" }].concat();
        let (mut parts, mut rest) = (Vec::new(), name.as_slice());
        loop {
            let part;
            (part, rest) = match rest {
                [] => return Self(parts),
                [b'%', b'h', rest @ ..] => (Part::Host, rest),
                [b'%', b'p', rest @ ..] => (Part::Pid, rest),
                [b'%', b'r', rest @ ..] => (Part::Rank, rest),
                [byte @ b'%', b'%', rest @ ..] | [byte, rest @ ..] => (Part::Byte(*byte), rest),
            };
            parts.push(part);
        }
    }

    /// A folder that all instances of a job agree on.
    pub fn default_for(instance: &Instance) -> Self {
        let job = instance.task.as_ref().map(|task| task.job.as_str()).filter(|it| !it.is_empty());
        let is_awkward = |letter: char| !letter.is_ascii_alphanumeric() && letter != '.';
        let folder = format!("commprobe-{}/", job.unwrap_or("job").replace(is_awkward, "-"));
        Self::new(folder.as_ref())
    }

    pub fn varies(&self) -> bool {
        self.0.iter().any(|part| !matches!(part, Part::Byte(_)))
    }

    pub fn expand(&self, instance: &Instance) -> PathBuf {
        let bytes = self.0.iter().flat_map(|part| match part {
            Part::Byte(byte) => vec![*byte],
            Part::Host => instance.host.clone().into_bytes(),
            Part::Pid => instance.pid.to_string().into_bytes(),
            Part::Rank => instance.rank.unwrap_or(0).to_string().into_bytes(),
        });
        OsString::from_vec(bytes.collect()).into()
    }

    /// Adds the rank, as `NAME.rankN.EXT`, if another instance could expand to the same name.
    pub fn expand_among_many(&self, instance: &Instance) -> PathBuf {
        let (path, has) = (self.expand(instance), |part| self.0.contains(&part));
        if has(Part::Rank) || has(Part::Host) && (has(Part::Pid) || instance.is_alone_on_host()) {
            return path;
        }
        let named = path.with_extension(format!("rank{}", instance.rank.unwrap_or(0)));
        named.with_added_extension(path.extension().unwrap_or_default())
    }

    /// The folders of all instances' traces, as a shell's word.
    pub fn folders(&self) -> String {
        let Some(last) = self.0.iter().rposition(|part| *part == Part::Byte(b'/')) else {
            return "./".to_owned();
        };
        let byte = |part: &Part| if let Part::Byte(byte) = part { Some(*byte) } else { None };
        let quoted = |parts: &[Part]| {
            let bytes: Vec<_> = parts.iter().filter_map(byte).collect();
            let text = String::from_utf8_lossy(&bytes);
            if text.is_empty() { String::new() } else { shell_words::quote(&text).into_owned() }
        };
        self.0[..=last].split(|part| byte(part).is_none()).map(quoted).collect::<Vec<_>>().join("*")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SRUN: &str = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=16 SLURM_JOB_ID=812 SLURM_STEP_ID=0";

    fn instance(variables: &str) -> Instance {
        let all: Vec<_> = variables.split(' ').filter_map(|pair| pair.split_once('=')).collect();
        let variable = |name: &str| all.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
        Instance::new("node07", 41, variable)
    }

    fn pattern(name: &str) -> Pattern {
        Pattern::new(name.as_ref())
    }

    #[test]
    fn only_the_three_letters_and_a_second_percent_sign_expand() {
        for (name, expected) in [
            ("%h/%r-%p.trace", "node07/3-41.trace"),
            ("100%%h%%%h", "100%h%node07"),
            ("%j µ%H%", "%j µ%H%"),
            ("run/", "run/node07.trace"),
        ] {
            assert_eq!(pattern(name).expand(&instance(SRUN)), Path::new(expected));
        }
        assert_eq!(pattern("%r").expand(&instance("")), Path::new("0"));
        assert_eq!(pattern("%r").expand(&instance("PMIX_RANK=5")), Path::new("5"));
    }

    #[test]
    fn the_rank_is_added_wherever_two_instances_could_meet() {
        for (name, per_host, expected) in [
            ("%h.trace", "1(x16)", "node07.trace"),
            ("%h.trace", "1(x16) PMI_RANK=3 PMI_SIZE=16", "node07.trace"),
            ("%h.trace", "1(x16) RANK=9 WORLD_SIZE=128", "node07.rank9.trace"),
            ("%h.trace", "8(x2)", "node07.rank3.trace"),
            ("%h.trace", "1(x14),2", "node07.rank3.trace"),
            ("%h-%p.trace", "8(x2)", "node07-41.trace"),
            ("%p.trace", "1(x16)", "41.rank3.trace"),
            ("%r.trace", "8(x2)", "3.trace"),
            ("job", "1(x16)", "job.rank3"),
        ] {
            let instance = instance(&format!("{SRUN} SLURM_STEP_TASKS_PER_NODE={per_host}"));
            assert_eq!(pattern(name).expand_among_many(&instance), Path::new(expected));
        }
    }

    #[test]
    fn a_batch_script_is_not_one_of_many() {
        assert!(!instance("SLURM_PROCID=0 SLURM_NTASKS=8").is_one_of_many());
        assert!(instance("PMIX_RANK=1").is_one_of_many() && instance(SRUN).is_one_of_many());
    }

    #[test]
    fn the_folders_can_be_pasted_into_a_shell() {
        let names = ["run/%h.trace", "%h.trace", "my run/%h/%r.trace", "%h/a"];
        assert_eq!(names.map(|name| pattern(name).folders()), ["run/", "./", "'my run/'*/", "*/"]);
        assert_eq!(Pattern::default_for(&instance(SRUN)).folders(), "commprobe-812.0/");
        let odd = instance("RANK=0 WORLD_SIZE=2 MASTER_PORT=/../%h");
        assert_eq!(Pattern::default_for(&odd).folders(), "commprobe--..--h/");
    }
}
