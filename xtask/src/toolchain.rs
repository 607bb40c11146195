//! What a stable toolchain lacks for building for other targets.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use borehole_tests::{
    process::{output, run},
    tools,
};

pub fn rustc(flag: &str) -> Result<String> {
    Ok(output(Command::new("rustc").arg(flag))?.trim().to_owned())
}

/// Whether the standard library is there for `target`, or rustup can add it.
pub fn has_target(target: &str) -> Result<bool> {
    Ok(Path::new(&rustc("--print=sysroot")?).join("lib/rustlib").join(target).exists()
        || output(Command::new("timeout").args(["60", "rustup", "target", "add", target])).is_ok())
}

/// Lets `cargo` take `-Zbuild-std`.
pub fn allow_build_std(cargo: &mut Command) -> Result<()> {
    cargo.env("RUSTC_BOOTSTRAP", "1");
    cargo.envs(core_source()?.map(|library| ("__CARGO_TESTS_ONLY_SRC_ROOT", library)));
    Ok(())
}

/// The source of `core`, unless the toolchain has it or rustup can add it.
fn core_source() -> Result<Option<PathBuf>> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    if Path::new(&rustc("--print=sysroot")?).join(LIBRARY).exists()
        || output(Command::new("rustup").args(["component", "add", "rust-src"])).is_ok()
    {
        return Ok(None);
    }
    let version = rustc("-V")?.split(' ').nth(1).context("rustc has no version")?.to_owned();
    let dir = tools::cached(&format!("rust-src-{version}"), |dir| {
        let mut conda = tools::conda_create(dir)
            .context("run `rustup component add rust-src`, or install micromamba")?;
        run(conda.args(["--no-deps", &format!("rust-src={version}")]))
    })?;
    Ok(Some(dir.join(LIBRARY)))
}
