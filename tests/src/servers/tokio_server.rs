//! The small server in tests/src/bin/tokio_server.rs, built as a release is, with a chosen tokio.

use std::{fs, path::PathBuf, process::Command};

use anyhow::Result;
use sha2::{Digest, Sha256};

use crate::{process::run_quietly, tools};

/// They are more than a year apart.
pub const OLDER_TOKIO: &str = "1.43.0";
pub const NEWER_TOKIO: &str = "1.55.0";
const SOURCE: &str = include_str!("../bin/tokio_server.rs");

/// The program, stripped and with link-time optimisation.
pub fn build(tokio: &str) -> Result<PathBuf> {
    let dir = tools::cached(
        &format!("tokio-server-{tokio}-{:.8x}", Sha256::digest(SOURCE)),
        |dir| {
            let manifest = format!(
            "package = {{ name = 'server', edition = '2024' }}
            workspace = {{}}
            profile.release = {{ lto = true, strip = true }}
            [dependencies]
            http-body-util = '0.1'
            hyper = {{ version = '1', features = ['http1', 'server'] }}
            hyper-util = {{ version = '0.1', features = ['tokio'] }}
            memmap2 = '0.9'
            tokio = {{ version = '={tokio}', features = ['fs', 'io-util', 'net', 'rt-multi-thread'] }}"
        );
            fs::create_dir_all(dir.join("src"))?;
            fs::write(dir.join("Cargo.toml"), manifest)?;
            fs::write(dir.join("src/main.rs"), SOURCE)?;
            let arguments = ["build", "--release", "--target-dir", "target"];
            run_quietly(Command::new("cargo").args(arguments).current_dir(dir))
        },
    )?;
    Ok(dir.join("target/release/server"))
}
