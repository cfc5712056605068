//! A command's variables, in the order in which it would have had them.

use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use nix::unistd::{AccessFlags, access};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Environment(Vec<(OsString, OsString)>);

impl Environment {
    pub fn own() -> Self {
        Self(env::vars_os().collect())
    }

    /// From `NAME=VALUE` entries that each end with a zero, as in `/proc`. Others are left out.
    pub fn parse(entries: &[u8]) -> Self {
        let pairs = entries.split(|byte| *byte == 0).filter_map(|entry| {
            let (name, value) = entry.split_at(entry.iter().position(|byte| *byte == b'=')?);
            Some((OsStr::from_bytes(name).into(), OsStr::from_bytes(&value[1..]).into()))
        });
        Self(pairs.collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = &(OsString, OsString)> {
        self.0.iter()
    }

    pub fn get(&self, name: impl AsRef<OsStr>) -> Option<&OsStr> {
        self.iter().find(|pair| pair.0 == name.as_ref()).map(|pair| pair.1.as_os_str())
    }

    pub fn set(&mut self, name: impl Into<OsString>, value: impl Into<OsString>) {
        let (name, value) = (name.into(), value.into());
        match self.0.iter_mut().find(|pair| pair.0 == name) {
            Some(pair) => pair.1 = value,
            None => self.0.push((name, value)),
        }
    }

    pub fn remove(&mut self, name: &str) {
        self.0.retain(|pair| pair.0 != name);
    }

    /// Shells and Open MPI say which program they start, and that was one of `wrappers`.
    pub fn name_command(&mut self, program: &OsStr, arguments: &[OsString], wrappers: &[PathBuf]) {
        let own_name = PathBuf::from(env::args_os().next().unwrap_or_default());
        if self.get("OMPI_COMMAND").is_some_and(|name| own_name.file_name() == Some(name)) {
            self.set("OMPI_COMMAND", Path::new(program).file_name().unwrap_or(program));
            match arguments {
                [] => self.remove("OMPI_ARGV"),
                _ => self.set("OMPI_ARGV", arguments.join(OsStr::new(" "))),
            }
        }
        let file = |path: &Path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
        let named = self.get("_").and_then(|path| file(path.as_ref()));
        if named.is_some() && wrappers.iter().any(|wrapper| file(wrapper) == named) {
            let folders = self.get("PATH").filter(|_| !program.as_bytes().contains(&b'/'));
            let mut paths =
                folders.into_iter().flat_map(env::split_paths).map(|it| it.join(program));
            let found =
                paths.find(|path| path.is_file() && access(path, AccessFlags::X_OK).is_ok());
            self.set("_", found.map_or(program.to_owned(), PathBuf::into_os_string));
        }
    }

    /// `Command::env` would sort them.
    #[allow(unsafe_code)]
    pub fn give_to(self, command: &mut Command) {
        let entries = self.0.into_iter().filter_map(|(name, value)| {
            CString::new([name.into_vec(), value.into_vec()].join(&b'=')).ok()
        });
        let list: &'static [usize] =
            Vec::leak(entries.map(|it| it.into_raw() as usize).chain([0]).collect());
        unsafe extern "C" {
            static mut environ: *const usize;
        }
        // SAFETY: the list and its entries last for ever, and only `exec` reads them.
        unsafe {
            command.pre_exec(move || {
                environ = list.as_ptr();
                Ok(())
            })
        };
    }
}
