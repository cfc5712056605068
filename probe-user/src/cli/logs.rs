//! The files that `--log` names.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use commprobe_formats::nccl_log::{self, Log};
use commprobe_formats::text;
use walkdir::{DirEntry, WalkDir};

/// A folder stands for all the files below it.
fn files(path: &Path) -> Result<Vec<PathBuf>> {
    const MAX_FILES: usize = 1 << 17;
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let entries = WalkDir::new(path).sort_by_file_name().into_iter().take(MAX_FILES + 1);
    let entries = entries.collect::<Result<Vec<_>, _>>()?;
    ensure!(
        entries.len() <= MAX_FILES,
        "it holds more than {MAX_FILES} files. Give one job's folder"
    );
    let files =
        Vec::from_iter(entries.into_iter().map(DirEntry::into_path).filter(|it| it.is_file()));
    ensure!(!files.is_empty(), "the folder is empty");
    Ok(files)
}

/// Of the logs and the topology.
pub fn check_one_input<'a>(paths: impl Iterator<Item = &'a PathBuf>) -> Result<()> {
    let from_input = paths.filter(|path| *path == Path::new("-"));
    ensure!(from_input.count() <= 1, "only one file can come from standard input");
    Ok(())
}

pub fn read(paths: &[PathBuf]) -> Result<Log> {
    let mut reader = nccl_log::Reader::default();
    let context = |path: &Path| format!("cannot check {}", path.display());
    for given in paths {
        for path in files(given).with_context(|| context(given))? {
            let mut read = || {
                nccl_log::check_size(path.metadata().map_or(0, |file| file.len()))?;
                reader.read(text::open(&path)?, &path.to_string_lossy())
            };
            read().with_context(|| context(&path))?;
        }
    }
    reader.finish()
}
