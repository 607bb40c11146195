//! `cargo xtask vm`: tries what `cargo xtask dist` made, on other kernels and as installed packages.

use std::{env, fs, os::unix::fs::symlink, path::PathBuf, process::Command};

use anyhow::{Result, ensure};
use borehole_tests::{
    hosts::{
        image::{OWN_ARCHITECTURE, copy},
        vm::{self, Machine},
        vm_minio, vm_stack,
    },
    process::{output, run, wrapped},
    tools,
};

use crate::{dist, packages, root, test};

pub const CASES: [&str; 7] =
    ["amd64-6.1", "amd64-6.12", "arm64-6.1", "arm64-6.12", "packages", "image", "stack"];

const UNIT: &str =
    "[Service]\nExecStart=/bin/bash /root/check.sh\nStandardOutput=tty\nStandardError=tty\n";

pub fn run_cases(cases: &[String]) -> Result<()> {
    test::install_missing(&[
        ("busybox", "busybox-static"),
        ("debootstrap", "debootstrap"),
        ("mkfs.ext4", "e2fsprogs"),
        ("openssl", "openssl"),
        ("qemu-system-aarch64", "qemu-system-arm"),
        ("qemu-system-x86_64", "qemu-system-x86"),
    ])?;
    for case in CASES.into_iter().filter(|case| cases.iter().any(|it| it == case)) {
        let said = match case.split_once('-') {
            Some((architecture, linux)) => trace(Machine { architecture, linux })?,
            None if case == "image" => run_image()?,
            None if case == "stack" => trace_stack()?,
            None => install_packages()?,
        };
        println!("{case}: {said}");
    }
    Ok(())
}

fn made(file: PathBuf) -> Result<PathBuf> {
    ensure!(file.exists(), "there is no {file:?}; run `cargo xtask dist` first");
    Ok(file)
}

fn minio_and_mc(architecture: &str) -> Result<[PathBuf; 2]> {
    match architecture {
        OWN_ARCHITECTURE => Ok([tools::minio()?, tools::mc()?]),
        _ => tools::foreign_minio(architecture),
    }
}

/// The older kernel's MinIO speaks plain text, and the newer one's TLS.
fn trace(machine: Machine) -> Result<String> {
    let own = made(dist::program(machine.architecture)?)?;
    let ([minio, mc], has_tls) = (minio_and_mc(machine.architecture)?, machine.linux != "6.1");
    let verdict = vm_minio::check(machine, [own, minio, mc], has_tls)?;
    Ok(format!("traced MinIO{}; {verdict}", if has_tls { " through TLS" } else { "" }))
}

fn trace_stack() -> Result<String> {
    test::install_missing(&["mdadm", "dmsetup"].map(|name| (name, name)))?;
    let given = env::var_os("BOREHOLE_BIN").map(|path| Ok(path.into()));
    vm_stack::check(given.unwrap_or_else(|| made(dist::program(vm::OLDEST.architecture)?))?)
}

fn run_image() -> Result<String> {
    test::fetch_kubernetes()?;
    let image = format!("BOREHOLE_IMAGE={}", made(dist::image(OWN_ARCHITECTURE)?)?.display());
    run(test::as_root(&[image])?.args(["--test", "cluster", "the_chart_traces"]))?;
    Ok("traced MinIO's pods, installed by the chart and by the manifest".into())
}

fn install_packages() -> Result<String> {
    let (machine, wrapper) = (vm::OLDEST, root::wrapper()?);
    let [deb, rpm] = [packages::deb, packages::rpm].map(|file| made(file(machine.architecture)?));
    let ([deb, rpm], [minio, mc]) = ([deb?, rpm?], minio_and_mc(machine.architecture)?);
    machine.kernel()?;
    if !wrapper.is_empty() {
        // A system's files belong to root.
        run(wrapped(&wrapper, env::current_exe()?).args(["vm", "packages"]))?;
        return Ok("checked as root".into());
    }
    let debian = tools::cached("debian-12-systemd", |dir| {
        let parts = ["--arch=amd64", "--variant=minbase", "--include=systemd,rpm", "bookworm"];
        output(Command::new("debootstrap").args(parts).arg(dir)).map(drop)
    })?;
    let dir = tempfile::tempdir()?;
    let system = dir.path().join("system");
    output(Command::new("cp").arg("-a").args([&debian, &system]))?;
    for (from, to) in [
        (deb, "root/borehole.deb"),
        (rpm, "root/borehole.rpm"),
        (minio, "usr/bin/minio"),
        (mc, "usr/bin/mc"),
    ] {
        copy(&from, &system.join(to))?;
    }
    fs::write(system.join("root/check.sh"), include_str!("vm_packages.sh"))?;
    let units = system.join("etc/systemd/system");
    fs::write(units.join("check.service"), UNIT)?;
    symlink("../check.service", units.join("multi-user.target.wants/check.service"))?;
    symlink("/dev/null", units.join("getty.target"))?;
    let console = machine.run(&[], &system, "exec switch_root /data /lib/systemd/systemd")?;
    ensure!(console.lines().any(|line| line == "passed: .rpm"), "{console}");
    Ok("the .deb and the .rpm each ran their service under systemd, and recorded an upload".into())
}
