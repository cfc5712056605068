//! The file of measurements that `model record` adds to. `docs/reference/model.md` gives its format.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use commprobe_formats::text;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Sides;
use super::assessment::{Assessment, Scope};

const FORMAT: &str = "commprobe-measurements";
const VERSION: u64 = 1;
const LIMIT_MIB: u64 = 64;
const MAX_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Measurement {
    pub host: String,
    pub label: Option<String>,
    pub recorded: String,
    pub files: Vec<String>,
    pub tool: String,
    pub test: Option<String>,
    /// The steps that `latency_us` is made of.
    pub steps: Sides<u32>,
    pub latency_us: Option<f64>,
    /// One rail's, if any step is between hosts.
    pub beta_gb_s: Option<f64>,
    /// Keys that a later release or the user added, which a rewrite must keep.
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    format: String,
    version: u64,
    measurements: Vec<Measurement>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// Who records, and what the files cannot say.
pub struct Occasion {
    pub host: String,
    pub label: Option<String>,
    pub time: String,
    pub rails: Option<u32>,
}

impl Measurement {
    /// Or why the run says nothing of the links between ranks.
    pub fn of(assessment: &Assessment, occasion: &Occasion) -> Result<Self, &'static str> {
        let Assessment { fit, run, scope, .. } = assessment;
        if run.failure.is_some() {
            return Err("the run failed");
        }
        let steps = assessment.steps().ok_or(match scope {
            Some(Scope::Local) => "it crosses no link between ranks",
            _ if run.subject.hosts.is_none() => {
                "it does not say how many hosts took part: give --hosts"
            }
            _ => "it does not say what ran: give --op and --ranks",
        })?;
        // Several ranks on a host may each have a NIC, so only the user knows the rails.
        let rails = match scope {
            Some(Scope::Intra) => Some(1),
            Some(Scope::Mixed) => occasion.rails,
            _ => occasion.rails.or(Some(1)),
        };
        let latency_us = fit.alpha_us.and(fit.latency_us);
        let beta_gb_s = fit.beta_gb_s.zip(rails).map(|(beta, rails)| beta / f64::from(rails));
        if latency_us.or(beta_gb_s).is_none() {
            return Err("it gives neither α nor β. `commprobe model fit` says why");
        }
        Ok(Self {
            host: occasion.host.clone(),
            label: occasion.label.clone(),
            recorded: occasion.time.clone(),
            files: run.files.clone(),
            tool: run.subject.tool.to_owned(),
            test: run.subject.test.clone(),
            steps,
            latency_us,
            beta_gb_s,
            rest: Map::new(),
        })
    }

    /// A run that is recorded twice must not weigh twice in the median.
    fn repeats(&self, other: &Self) -> bool {
        // Reading a number back from JSON may change its last digit.
        let figures = |it: &Self| [it.latency_us, it.beta_gb_s].map(|it| it.map(|it| it as f32));
        (&self.host, &self.label, &self.tool, &self.test, self.steps, figures(self))
            == (&other.host, &other.label, &other.tool, &other.test, other.steps, figures(other))
    }
}

pub fn default_path() -> Result<PathBuf> {
    let chosen = std::env::var_os("XDG_DATA_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    let folder = chosen.or_else(|| Some(std::env::home_dir()?.join(".local/share")));
    Ok(folder
        .context("there is no home folder: name a file with --store")?
        .join("commprobe/measurements.json"))
}

fn load(path: &Path) -> Result<Stored> {
    let bytes = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        opened => text::read_limited(opened?, LIMIT_MIB)?,
    };
    if bytes.is_empty() {
        return Ok(Stored {
            format: FORMAT.into(),
            version: VERSION,
            measurements: Vec::new(),
            rest: Map::new(),
        });
    }
    let damaged =
        "it is damaged, or is no file of measurements. Mend it, or name another with --store";
    let json: Value = serde_json::from_str(&text::unicode(&bytes)).context(damaged)?;
    ensure!(json["format"] == FORMAT, "it is no file of measurements. Name another with --store");
    ensure!(
        json["version"].as_u64() <= Some(VERSION),
        "it is from a newer commprobe. Upgrade this one"
    );
    serde_json::from_value(json).context(damaged)
}

pub fn read(path: &Path) -> Result<Vec<Measurement>> {
    let stored = load(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(stored.measurements)
}

/// Says of each measurement whether it was new.
pub fn add(path: &Path, measurements: &[Measurement]) -> Result<Vec<bool>> {
    // A link to the file stays a link.
    let real = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    rewrite(&real, measurements).with_context(|| format!("cannot record in {}", path.display()))
}

fn rewrite(path: &Path, measurements: &[Measurement]) -> Result<Vec<bool>> {
    let facts = fs::metadata(path).ok();
    ensure!(facts.as_ref().is_none_or(|it| it.is_file()), "it is no plain file");
    let folder = path.parent().context("it is no plain file")?;
    fs::create_dir_all(folder)?;
    let _lock = lock(&path.with_added_extension("lock"))?;
    let mut stored = load(path)?;
    let mut add_if_new = |new: &Measurement| {
        let is_new = !stored.measurements.iter().any(|old| old.repeats(new));
        stored.measurements.extend(is_new.then(|| new.clone()));
        is_new
    };
    let were_new = measurements.iter().map(&mut add_if_new).collect();
    let json = serde_json::to_string_pretty(&stored)? + "\n";
    ensure!(
        json.len() as u64 <= LIMIT_MIB << 20,
        "it is full at {LIMIT_MIB} MiB. Name another with --store"
    );
    let mut interim = tempfile::NamedTempFile::new_in(folder)?;
    interim.write_all(json.as_bytes())?;
    if let Some(facts) = facts {
        interim.as_file().set_permissions(facts.permissions())?;
    }
    interim.as_file().sync_all()?;
    interim.persist(path)?;
    Ok(were_new)
}

/// The file itself is replaced, so the lock needs one that stays.
fn lock(path: &Path) -> Result<File> {
    let (file, start) = (File::options().append(true).create(true).open(path)?, Instant::now());
    while let Err(error) = file.try_lock() {
        match error {
            fs::TryLockError::Error(error) => return Err(error.into()),
            _ if start.elapsed() > MAX_WAIT => {
                bail!("another commprobe is using it. Try again")
            }
            _ => std::thread::sleep(Duration::from_millis(10)),
        }
    }
    Ok(file)
}
