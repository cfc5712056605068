//! `commprobe model record` and `commprobe model export`.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Result, bail, ensure};
use commprobe_model::medians::Medians;
use commprobe_model::store;
use commprobe_model::store::{Measurement, Occasion};
use commprobe_views::model::fit::title;
use commprobe_views::model::record::{Receipt, Skipped};

use super::fit::Runs;

/// Fit measurements, and keep their α and β for `model export`
#[derive(clap::Args)]
#[command(after_help = "Examples:
  commprobe model record one-host.log write_lat.txt write_bw.txt
  commprobe model record two-hosts.log --rails 8 --label new-driver")]
pub struct Record {
    #[command(flatten)]
    runs: Runs,
    #[command(flatten)]
    shelf: Shelf,
}

/// Give the medians of the recorded α and β, within and between hosts
#[derive(clap::Args)]
#[command(after_help = "Example:
  commprobe model export --json > cluster.json
  commprobe model predict all-reduce --ranks 64 --hosts 8 --rails 8 --bytes 1GB --fit cluster.json")]
pub struct Export {
    #[command(flatten)]
    shelf: Shelf,
    /// Use the measurements of every host in the file
    #[arg(long, conflicts_with = "host")]
    all_hosts: bool,
}

#[derive(clap::Args)]
struct Shelf {
    /// The file of measurements [default: ~/.local/share/commprobe/measurements.json, or under XDG_DATA_HOME]
    #[arg(long, value_name = "FILE")]
    store: Option<PathBuf>,
    /// Whose measurements they are [default: this host]
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
    /// A name that keeps unlike measurements apart, such as cuda or tcp
    #[arg(long, value_name = "NAME")]
    label: Option<String>,
}

impl Shelf {
    fn path(&self) -> Result<PathBuf> {
        self.store.clone().map_or_else(store::default_path, Ok)
    }

    fn host(&self) -> Result<String> {
        let this_host = || Ok(nix::unistd::gethostname()?.to_string_lossy().into_owned());
        self.host.clone().map_or_else(this_host, Ok)
    }
}

impl Record {
    pub fn record(&self) -> Result<Receipt> {
        let occasion = Occasion {
            host: self.shelf.host()?,
            label: self.shelf.label.clone(),
            time: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            rails: self.runs.rails,
        };
        let (mut usable, mut titles, mut skipped) = (Vec::new(), Vec::new(), Vec::new());
        for assessment in self.runs.assess(None)?.fits {
            let run = title(&assessment.run);
            match Measurement::of(&assessment, &occasion) {
                Ok(measurement) => {
                    usable.push(measurement);
                    titles.push(run);
                }
                Err(reason) => skipped.push(Skipped { run, reason }),
            }
        }
        if let Some(Skipped { run, reason }) = skipped.first().filter(|_| usable.is_empty()) {
            bail!("nothing was recorded. {run}: {reason}");
        }
        let (path, mut recorded) = (self.shelf.path()?, Vec::new());
        let were_new = store::add(&path, &usable)?;
        for ((measurement, run), is_new) in usable.into_iter().zip(titles).zip(were_new) {
            match is_new {
                true => recorded.push(measurement),
                false => skipped.push(Skipped { run, reason: "it is recorded already" }),
            }
        }
        Ok(Receipt {
            schema: 1,
            store: path.display().to_string(),
            host: occasion.host,
            recorded,
            skipped,
        })
    }
}

impl Export {
    pub fn medians(&self) -> Result<Medians> {
        let (path, label) = (self.shelf.path()?, &self.shelf.label);
        let host = (!self.all_hosts).then(|| self.shelf.host()).transpose()?;
        let (wanted, others): (Vec<_>, Vec<_>) = store::read(&path)?.into_iter().partition(|it| {
            host.as_ref().is_none_or(|host| it.host == *host)
                && (label.is_none() || it.label == *label)
        });
        let path = path.display();
        ensure!(
            !wanted.is_empty() || !others.is_empty(),
            "{path} has no measurements. `commprobe model record FILE` adds some"
        );
        if wanted.is_empty() {
            let name = |it: &Measurement| {
                it.label.as_ref().map_or(it.host.clone(), |label| format!("{} ({label})", it.host))
            };
            let names: Vec<_> =
                BTreeSet::from_iter(others.iter().map(name)).into_iter().take(8).collect();
            bail!(
                "{path} has no such measurements, but those of {}. Choose with --host, --all-hosts or --label",
                names.join(", ")
            );
        }
        Ok(Medians::of(host, &wanted))
    }
}
