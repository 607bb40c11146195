//! Builds and downloads run as the user; only what traces runs as root.

use std::{env, ffi::OsString, os::unix::process::CommandExt};

use anyhow::{Context, Result};
use borehole_tests::{process::wrapped, tools};

use crate::cargo;

/// What to put before a command so that it runs as root, with the user's tools and cache.
pub fn wrapper() -> Result<Vec<String>> {
    if rustix::process::geteuid().is_root() {
        return Ok(Vec::new());
    }
    tools::on_path("sudo").context("tracing needs root; install sudo, or run this as root")?;
    let given = [("PATH", env::var_os("PATH")), ("BOREHOLE_CACHE", Some(tools::cache()?.into()))];
    let kernel = [("BOREHOLE_TEST_KERNEL", env::var_os("BOREHOLE_TEST_KERNEL"))];
    let assignment = |(name, value): (&str, Option<OsString>)| {
        Some(format!("{name}={}", value?.to_string_lossy()))
    };
    Ok(["sudo".into(), "env".into()]
        .into_iter()
        .chain(given.into_iter().chain(kernel).filter_map(assignment))
        .collect())
}

/// Builds the release binary and starts this command again, as root and with that binary.
/// In that second run it simply returns.
pub fn continue_with_release() -> Result<()> {
    if env::var_os("BOREHOLE_BIN").is_some() && rustix::process::geteuid().is_root() {
        return Ok(());
    }
    let wrapper = wrapper()?;
    let binary =
        env::var_os("BOREHOLE_BIN").map_or_else(cargo::build_release, |path| Ok(path.into()))?;
    let mut command = wrapped(&wrapper, "env");
    command
        .arg(format!("BOREHOLE_BIN={}", binary.display()))
        .arg(env::current_exe()?)
        .args(env::args_os().skip(1));
    Err(command.exec().into())
}
