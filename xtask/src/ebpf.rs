//! `cargo xtask ebpf`: builds the kernel program. The result is committed so that users need no
//! BPF toolchain, with a stamp that ties it to its source.

use std::{env, fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use borehole_tests::{process::run, tools, workspace};
use object::{Object, ObjectSection, ObjectSymbol};
use sha2::{Digest, Sha256};

use crate::{
    cargo::{cargo, target_dir},
    test::apt_install,
    toolchain::{allow_build_std, rustc},
};

const OBJECT: &str = "ebpf/borehole.bpf.o";
const STAMP: &str = "ebpf/borehole.bpf.sha256";
const STALE: &str =
    "the committed kernel program does not match its source; run `cargo xtask ebpf`";
const LINKER_VERSION: &str = "0.13.0";

pub fn rebuild() -> Result<()> {
    fs::write(workspace().join(OBJECT), build()?)?;
    Ok(fs::write(workspace().join(STAMP), stamp()?)?)
}

/// Needs no toolchain.
pub fn check_stamp() -> Result<()> {
    ensure!(fs::read_to_string(workspace().join(STAMP))? == stamp()?, STALE);
    Ok(())
}

/// Holds only with the compiler that built the committed one.
pub fn check_build() -> Result<()> {
    let committed = fs::read(workspace().join(OBJECT))?;
    ensure!(loaded_parts(&committed)? == loaded_parts(&build()?)?, STALE);
    check_stamp()
}

/// All of an object but the names that the compiler makes up. Those hold a hash that depends on
/// where the source of `core` is installed.
fn loaded_parts(object: &[u8]) -> Result<Vec<Vec<u8>>> {
    let (file, mut parts) = (object::File::parse(object)?, Vec::new());
    for section in file.sections() {
        if !matches!(section.name()?, ".strtab" | ".symtab") {
            parts.extend([section.name()?.into(), section.data()?.into()]);
        }
    }
    let is_hashed = |name: &str| name.contains("_R") || name.contains("anon.");
    for symbol in file.symbols() {
        let name = Some(symbol.name()?).filter(|name| !is_hashed(name));
        let place = (symbol.section_index(), symbol.address(), symbol.size());
        parts.push(format!("{name:?} {place:?}").into());
    }
    Ok(parts)
}

fn stamp() -> Result<String> {
    let mut files = vec![workspace().join(OBJECT), workspace().join("ebpf/Cargo.toml")];
    for dir in ["common/src", "ebpf/src"] {
        for entry in fs::read_dir(workspace().join(dir))? {
            files.push(entry?.path());
        }
    }
    files.sort();
    let mut hash = Sha256::new();
    for file in files {
        hash.update(fs::read(file)?);
    }
    Ok(format!("{:x}\n", hash.finalize()))
}

fn build() -> Result<Vec<u8>> {
    let mut command = cargo(
        "build --locked --package borehole-ebpf --profile ebpf --target bpfel-unknown-none -Zbuild-std=core",
    );
    // The program takes registers from its settings, so the architecture named here is never used.
    command.env("RUSTFLAGS", r#"--cfg bpf_target_arch="x86_64""#);
    command.env("CARGO_TARGET_BPFEL_UNKNOWN_NONE_LINKER", linker()?);
    allow_build_std(&mut command)?;
    run(&mut command)?;
    Ok(fs::read(target_dir()?.join("bpfel-unknown-none/ebpf/borehole-ebpf"))?)
}

fn linker() -> Result<PathBuf> {
    if let Some(path) = tools::on_path("bpf-linker") {
        return Ok(path);
    }
    let about = rustc("-vV")?;
    let llvm = about
        .split("LLVM version: ")
        .nth(1)
        .and_then(|version| version.split('.').next())
        .context("rustc has no LLVM")?;
    let dir = tools::cached(&format!("bpf-linker-{LINKER_VERSION}-llvm-{llvm}"), |dir| {
        let home = PathBuf::from(format!("/usr/lib/llvm-{llvm}"));
        if !home.join("lib/libPolly.a").exists() {
            apt_install(&[&format!("llvm-{llvm}-dev"), &format!("libpolly-{llvm}-dev")])?;
        }
        let path = format!("{}/bin:{}", home.display(), env::var("PATH")?);
        let install = format!(
            "install bpf-linker@{LINKER_VERSION} --locked --no-default-features --features llvm-{llvm} --root"
        );
        run(cargo(&install).arg(dir).env("PATH", path))
    })?;
    Ok(dir.join("bin/bpf-linker"))
}
