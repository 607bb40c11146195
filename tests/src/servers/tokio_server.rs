//! The small server in tests/examples/tokio_server.rs, in several builds.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::{process::run_quietly, tools};

/// They are more than a year apart.
pub const OLDER_TOKIO: &str = "1.43.0";
pub const NEWER_TOKIO: &str = "1.55.0";
const SOURCE: &str = include_str!("../../examples/tokio_server.rs");

const MANIFEST: &str = "package = { name = 'server', edition = '2024' }
workspace = {}
profile.release = { lto = true }
[dependencies]
http-body-util = '0.1'
hyper = { version = '1', features = ['http1', 'http2', 'server'] }
hyper-util = { version = '0.1', features = ['tokio'] }
memmap2 = '0.9'
tokio = { version = '=RELEASE', features = ['fs', 'io-util', 'net', 'rt-multi-thread'] }
tokio-rustls = { version = '0.26', default-features = false, features = ['ring', 'tls12'] }";

/// The build beside the running test. It is not optimised, and has aws-lc as its crypto provider.
pub fn of_workspace() -> Result<PathBuf> {
    let test = std::env::current_exe()?;
    Ok(test.ancestors().nth(2).context("an odd path")?.join("examples/tokio_server"))
}

/// The program, stripped and with link-time optimisation.
pub fn build(tokio: &str) -> Result<PathBuf> {
    Ok(build_with_symbols(tokio)?.with_file_name("stripped"))
}

/// It has link-time optimisation, and ring as its crypto provider.
pub fn build_with_symbols(tokio: &str) -> Result<PathBuf> {
    let name = format!("tokio-server-{tokio}-{:.8x}", Sha256::digest([MANIFEST, SOURCE].concat()));
    let dir = tools::cached(&name, |dir| {
        fs::create_dir_all(dir.join("src"))?;
        fs::write(dir.join("Cargo.toml"), MANIFEST.replace("RELEASE", tokio))?;
        fs::write(dir.join("src/main.rs"), SOURCE)?;
        let arguments = ["build", "--release", "--target-dir", "target"];
        run_quietly(Command::new("cargo").args(arguments).current_dir(dir))?;
        let release = dir.join("target/release");
        run_quietly(Command::new("strip").args(["-o", "stripped", "server"]).current_dir(release))
    })?;
    Ok(dir.join("target/release/server"))
}
