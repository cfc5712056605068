//! `commprobe report` of several traces, or of a folder of them.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, bail, ensure};
use commprobe_cluster::{Gathered, Store, Traced, parallel};
use commprobe_diagnosis::diagnose_cluster;
use commprobe_report::{LeftOut, NoticeKind};
use commprobe_text::progress::Progress;
use commprobe_trace::Reader;
use commprobe_views::html;

use super::{Format, StepVisitor, is_trace, page};

pub fn run(paths: &[PathBuf], format: &Format) -> Result<u8> {
    let mut files = Vec::new();
    for path in paths {
        let found = traces_at(path).with_context(|| format!("cannot report on {}", path.display()));
        files.extend(found?);
    }
    ensure!(
        !format.steps && format.html.is_none()
            || files.iter().all(|file| file.is_file() || !file.exists()),
        "--steps and --html read traces twice, so they need files and not pipes"
    );
    let Gathered { reports, hop_names, cluster } = gather(&files)?;
    let sources = cluster.traces.iter().map(|trace| {
        let path = files.iter().find(|path| path.display().to_string() == trace.file);
        (path, trace.capture.host.clone())
    });
    let sources = Vec::from_iter(sources.zip(hop_names));
    let open = |trace: usize| {
        let path =
            sources.get(trace).and_then(|((path, _), _)| *path).ok_or(io::ErrorKind::NotFound)?;
        Reader::open(File::open(path)?).map_err(io::Error::other)
    };
    let each_step = |visit: &mut StepVisitor| {
        sources.iter().enumerate().try_for_each(|(trace, ((_, host), names))| {
            commprobe_analysis::each_step(open(trace)?, |mut step| {
                commprobe_cluster::name_step(&mut step, host, names);
                visit(step)
            })
        })
    };
    let report = diagnose_cluster(reports, cluster);
    let code = format.write(&mut io::stdout().lock(), &report, each_step)?;
    if let Some(path) = &format.html {
        page::save(path, &html::cluster::page(&report.gravest_first(), open)?)?;
    }
    Ok(code)
}

/// A job's folder has its logs and pages too, which are passed over.
fn traces_at(path: &Path) -> Result<Vec<PathBuf>> {
    if !fs::metadata(path)?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
    let mut files = entries.collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        // macOS adds such a file beside each that it copies.
        let is_named_so = name.contains(".trace") && !name.starts_with("._");
        is_named_so && (file.is_file() || !file.exists()) || is_trace(file)
    });
    files.sort();
    ensure!(!files.is_empty(), "it has no trace: name the folder that -o wrote to");
    Ok(files)
}

fn gather(files: &[PathBuf]) -> Result<Gathered> {
    let (store, progress, begun) = (Store::default(), Progress::default(), AtomicUsize::new(0));
    let read = |path: &PathBuf| -> Result<Traced> {
        let number = begun.fetch_add(1, Ordering::Relaxed) + 1;
        progress.show(&format!("reading trace {number} of {}", files.len()));
        Ok(commprobe_cluster::read(
            path.display().to_string(),
            Reader::open(File::open(path)?)?,
            &store,
        )?)
    };
    let (mut traces, mut left_out) = (Vec::new(), Vec::new());
    for (path, read) in files.iter().zip(parallel::map(files, read)) {
        let file = path.display().to_string();
        match read {
            Ok(trace) if !trace.host().is_empty() => traces.push(trace),
            failed => {
                let reason =
                    failed.err().map_or("it ends before its first block".to_owned(), |error| {
                        format!("{error:#}")
                    });
                left_out.push(LeftOut { file, kind: NoticeKind::Unreadable, reason });
            }
        }
    }
    if let Some(LeftOut { file, reason, .. }) = left_out.first().filter(|_| traces.is_empty()) {
        bail!("none of the files can be read, such as {file}: {reason}");
    }
    progress.show("joining the traces");
    let gathered = commprobe_cluster::gather(traces, left_out, &store);
    store.check().context("the temporary folder cannot hold the transfers' times: set TMPDIR")?;
    Ok(gathered)
}
