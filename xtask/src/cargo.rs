//! Calls cargo in the workspace.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use borehole_tests::{process::run, workspace};

/// cargo, with `arguments` split at spaces.
pub fn cargo(arguments: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.args(arguments.split_whitespace()).current_dir(workspace());
    // `cargo run` describes xtask in these, and build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            command.env_remove(name);
        }
    }
    command
}

pub fn target_dir() -> Result<PathBuf> {
    env::current_exe()?
        .ancestors()
        .nth(2)
        .map(Path::to_owned)
        .context("xtask is not in a target directory")
}

pub fn build_release() -> Result<PathBuf> {
    run(&mut cargo("build --release --locked --package borehole"))?;
    Ok(target_dir()?.join("release/borehole"))
}
