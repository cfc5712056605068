//! The licences of the crates that go into the binary.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use spdx::{Expression, ParseMode};

use crate::shell::{Run, cargo};

const PERMISSIVE: [&str; 9] = [
    "0BSD",
    "Apache-2.0",
    "BSD-2-Clause",
    "BSD-3-Clause",
    "ISC",
    "MIT",
    "Unicode-3.0",
    "Unlicense",
    "Zlib",
];

/// Each one's name and version, and its licence.
fn linked() -> Result<BTreeSet<(String, String)>> {
    let mut tree = cargo();
    tree.args(["tree", "--quiet", "--package=commprobe", "--edges=normal", "--prefix=none"]);
    let listing = tree.args(["--no-dedupe", "--format={p}|{l}"]).text()?;
    let entry = |line: &str| {
        let (package, licence) = line.split_once('|')?;
        Some((package.split(" (").next()?.to_owned(), licence.to_owned()))
    };
    Ok(listing.lines().filter_map(entry).collect())
}

fn is_permissive(licence: &str) -> bool {
    Expression::parse_mode(licence, ParseMode::LAX).is_ok_and(|expression| {
        expression.evaluate(|one| one.license.id().is_some_and(|id| PERMISSIVE.contains(&id.name)))
    })
}

pub fn check() -> Result<()> {
    let refused = Vec::from_iter(linked()?.into_iter().filter(|it| !is_permissive(&it.1)));
    ensure!(refused.is_empty(), "these licences are not known to be permissive: {refused:?}");
    Ok(())
}

/// The notices that must go with a binary. Each text stands once, after the crates that have it.
pub fn notices() -> Result<String> {
    #[derive(Deserialize)]
    struct Metadata {
        packages: Vec<Package>,
    }
    #[derive(Deserialize)]
    struct Package {
        name: String,
        version: String,
        manifest_path: PathBuf,
    }
    let json = cargo().args(["metadata", "--quiet", "--format-version=1"]).text()?;
    let Metadata { packages } = serde_json::from_str(&json)?;
    let mut texts = BTreeMap::<String, BTreeSet<String>>::new();
    for (name, licence) in linked()?.into_iter().filter(|it| !it.0.starts_with("commprobe")) {
        let package = packages.iter().find(|it| format!("{} v{}", it.name, it.version) == name);
        let folder = package.and_then(|it| it.manifest_path.parent()).context(name.clone())?;
        let files = fs::read_dir(folder)?.flatten().filter(|file| {
            let name = file.file_name().to_string_lossy().to_uppercase();
            ["LICEN", "COPY", "NOTICE"].iter().any(|start| name.starts_with(start))
        });
        let mut own = Vec::from_iter(files.filter_map(|file| fs::read_to_string(file.path()).ok()));
        if own.is_empty() {
            own.push(format!("Licensed under {licence}.\n"));
        }
        own.into_iter().for_each(|text| _ = texts.entry(text).or_default().insert(name.clone()));
    }
    let section = |(text, names)| format!("==== {}\n\n{text}\n", Vec::from_iter(names).join(", "));
    Ok(texts.into_iter().map(|entry: (String, BTreeSet<String>)| section(entry)).collect())
}
