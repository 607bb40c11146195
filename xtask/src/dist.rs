//! `cargo xtask dist`: static programs, and what ships them, in `target/dist`.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use borehole_tests::{
    hosts::image::{Image, OWN_ARCHITECTURE, copy},
    process::{output, run},
    tools, workspace,
};

use crate::{
    cargo::{cargo, target_dir},
    packages,
    test::{apt_install, install_missing},
    toolchain,
};

pub const ARCHITECTURES: [&str; 2] = ["amd64", "arm64"];
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Mozilla's list, without what this machine's administrator has added.
const AUTHORITIES: &str = "/usr/share/ca-certificates/mozilla";

/// The name that Rust, the C compiler and rpm have for it.
pub fn processor(architecture: &str) -> &'static str {
    if architecture == "arm64" { "aarch64" } else { "x86_64" }
}

pub fn dir() -> Result<PathBuf> {
    Ok(target_dir()?.join("dist"))
}

pub fn program(architecture: &str) -> Result<PathBuf> {
    Ok(dir()?.join(format!("borehole-{VERSION}-linux-{architecture}")))
}

pub fn image(architecture: &str) -> Result<PathBuf> {
    Ok(dir()?.join(format!("borehole-{VERSION}-{architecture}.oci.tar")))
}

pub fn run_for(architectures: &[String]) -> Result<()> {
    install_missing(&[("rpmbuild", "rpm"), ("dpkg-deb", "dpkg")])?;
    let (dir, shared) = (dir()?, tempfile::tempdir()?);
    if dir.exists() {
        fs::remove_dir_all(&dir)?;
    }
    packages::stage_shared(shared.path(), &build(OWN_ARCHITECTURE)?)?;
    for architecture in architectures {
        copy(&build(architecture)?, &program(architecture)?)?;
        packages::write_both(shared.path(), architecture)?;
        write_image(architecture)?;
    }
    let mut chart = Command::new(tools::helm()?);
    output(chart.arg("package").arg(workspace().join("deploy/chart")).current_dir(&dir))?;
    copy(&workspace().join("deploy/borehole.yaml"), &dir.join("borehole.yaml"))?;
    let mut summary = Command::new("sh");
    run(summary.args(["-c", "sha256sum borehole* > SHA256SUMS && pwd && ls -sh1"]).current_dir(dir))
}

fn build(architecture: &str) -> Result<PathBuf> {
    let (processor, home) = (processor(architecture), target_dir()?.join("static"));
    let target = format!("{processor}-unknown-linux-gnu");
    let mut command =
        cargo(&format!("build --release --locked --package borehole --target {target}"));
    let variable =
        |name| format!("CARGO_TARGET_{}_{name}", target.to_uppercase().replace('-', "_"));
    command
        .arg("--target-dir")
        .arg(&home)
        .env(variable("RUSTFLAGS"), "-Ctarget-feature=+crt-static");
    command.env_remove("RUSTFLAGS");
    if architecture != OWN_ARCHITECTURE {
        let compiler = format!("{processor}-linux-gnu-gcc");
        let package = format!("gcc-{}-linux-gnu", processor.replace('_', "-"));
        if tools::on_path(&compiler).is_none() {
            apt_install(&[&package, &format!("libc6-dev-{architecture}-cross")])?;
        }
        command.env(variable("LINKER"), compiler);
    }
    if !toolchain::has_target(&target)? {
        toolchain::allow_build_std(command.arg("-Zbuild-std=std"))?;
    }
    run(&mut command)?;
    let program = home.join(target).join("release/borehole");
    let needs = output(Command::new("readelf").arg("--dynamic").arg(&program))?;
    ensure!(!needs.contains("NEEDED"), "{program:?} is not static:\n{needs}");
    Ok(program)
}

fn write_image(architecture: &str) -> Result<()> {
    let root = tempfile::tempdir()?;
    copy(&program(architecture)?, &root.path().join("usr/bin/borehole"))?;
    copy(&workspace().join("LICENSE"), &root.path().join("usr/share/doc/borehole/LICENSE"))?;
    let authorities = fs::read_dir(AUTHORITIES).context("install Debian's ca-certificates")?;
    let mut files: Vec<_> = authorities.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
    files.sort();
    let texts = files.iter().map(fs::read_to_string).collect::<Result<Vec<_>, _>>()?;
    write(&root.path().join("etc/ssl/certs/ca-certificates.crt"), &texts.join("\n"))?;
    let (name, root) = (&format!("localhost/borehole:{VERSION}"), root.path().into());
    Image { name, architecture, root, entry_point: &["borehole"] }.write(&image(architecture)?)
}

pub fn write(path: &Path, text: &str) -> Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    Ok(fs::write(path, text)?)
}
