//! The file that a command writes. It is private, and until it is kept it has replaced nothing.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, ErrorKind, IsTerminal},
    os::{fd::AsFd, unix::fs::OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow};

use crate::config::ConfigError;

pub struct OutputFile {
    pub file: File,
    pub path: PathBuf,
    /// Where the bytes are until the file is kept. It is removed if that never happens.
    draft: Option<PathBuf>,
}

impl OutputFile {
    /// `-` is standard output.
    pub fn create(path: &Path, replace: bool) -> Result<Self> {
        let failed = |error: io::Error| match error.kind() {
            ErrorKind::AlreadyExists => {
                ConfigError(format!("{path:?} exists; give another name, or add --force")).into()
            }
            _ => anyhow!(
                "cannot write {path:?}: {error}; give a file in a directory that you may write to"
            ),
        };
        let as_it_is = |file| Self { file, path: path.into(), draft: None };
        if path == "-" {
            if io::stdout().is_terminal() {
                return Err(ConfigError(
                    "standard output is a terminal; redirect it to a file".into(),
                )
                .into());
            }
            return Ok(as_it_is(io::stdout().as_fd().try_clone_to_owned()?.into()));
        }
        // A pipe or a device is written to, never replaced.
        if fs::metadata(path).is_ok_and(|found| found.is_dir() || replace && !found.is_file()) {
            return OpenOptions::new().write(true).open(path).map(as_it_is).map_err(failed);
        }
        let draft = match replace {
            true => path.with_file_name(format!(".borehole-{:08x}", fastrand::u32(..))),
            false => path.into(),
        };
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft);
        let output = Self { file: file.map_err(failed)?, path: path.into(), draft: Some(draft) };
        // Whoever used sudo reads the result without it.
        let id = |name| std::env::var(name).ok()?.parse().ok();
        let _ = std::os::unix::fs::fchown(&output.file, id("SUDO_UID"), id("SUDO_GID"));
        Ok(output)
    }

    pub fn keep(&mut self) -> Result<()> {
        if let Some(draft) = self.draft.as_ref().filter(|draft| **draft != self.path) {
            fs::rename(draft, &self.path).map_err(|error| {
                anyhow!("cannot replace {:?}: {error}; give another name", self.path)
            })?;
        }
        self.draft = None;
        Ok(())
    }
}

impl Drop for OutputFile {
    fn drop(&mut self) {
        if let Some(draft) = &self.draft {
            let _ = fs::remove_file(draft);
        }
    }
}
