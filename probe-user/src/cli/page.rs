//! The file that `--html` names. It is written whole or not at all, and replaces only another page.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use commprobe_launch::as_invoker;
use commprobe_views::html::SIGNATURE;
use tempfile::NamedTempFile;

use super::say;

fn is_page_or_empty(path: &Path) -> io::Result<bool> {
    let mut start = Vec::new();
    File::open(path)?.take(SIGNATURE.len() as u64).read_to_end(&mut start)?;
    Ok(start.is_empty() || start == SIGNATURE.as_bytes())
}

/// Runs `work` on a new file beside `path`, which is gone afterwards unless `work` keeps it.
fn with_draft(path: &Path, work: impl FnOnce(NamedTempFile) -> io::Result<()>) -> Result<()> {
    let shown = path.display();
    ensure!(
        path != Path::new("-"),
        "a page cannot go to standard output: give --html a file's name"
    );
    if let Ok(existing) = as_invoker(|| fs::symlink_metadata(path)) {
        ensure!(existing.is_file(), "{shown} is not a regular file: give --html a file's name");
        ensure!(
            as_invoker(|| is_page_or_empty(path))
                .with_context(|| format!("cannot read {shown}"))?,
            "{shown} exists and is not a page of commprobe's: give --html another name, or remove it"
        );
    }
    let folder = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut builder = tempfile::Builder::new();
    builder.prefix(".commprobe").permissions(Permissions::from_mode(0o666));
    as_invoker(|| work(builder.tempfile_in(folder)?)).with_context(|| {
        format!("cannot write {shown}: give --html a place that exists, is writable and has room")
    })
}

pub fn check(path: &Path) -> Result<()> {
    with_draft(path, |_| Ok(()))
}

pub fn save(path: &Path, page: &str) -> Result<()> {
    with_draft(path, |mut draft| {
        draft.write_all(page.as_bytes())?;
        draft.as_file().sync_all()?;
        draft.persist(path).map(drop).map_err(|failure| failure.error)
    })?;
    say(&format!("the page is in {}", path.display()));
    Ok(())
}
