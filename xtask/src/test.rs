//! `cargo xtask test`: gets what the tests need, and runs them.

use std::{process::Command, time::Instant};

use anyhow::{Result, ensure};
use borehole_tests::{
    hosts::vm,
    process::{self, output, wrapped},
    servers::{
        go_server, hdfs,
        other_servers::Product,
        ozone::{self, Role},
    },
    tools,
};

use crate::{cargo::cargo, ebpf, root};

/// Programs that tests run, and their Debian packages.
const PROGRAMS: [(&str, &str); 18] = [
    ("busybox", "busybox-static"),
    ("bindfs", "bindfs"),
    ("chromedriver", "chromium-driver"),
    ("chromium", "chromium"),
    ("curl", "curl"),
    ("ip", "iproute2"),
    ("mkfs.ext4", "e2fsprogs"),
    ("mkfs.xfs", "xfsprogs"),
    ("nft", "nftables"),
    ("nghttpx", "nghttp2-proxy"),
    ("nginx", "nginx-light"),
    ("openssl", "openssl"),
    ("prometheus-alertmanager", "prometheus-alertmanager"),
    ("promtool", "prometheus"),
    ("qemu-system-x86_64", "qemu-system-x86"),
    ("strace", "strace"),
    ("time", "time"),
    ("tmux", "tmux"),
];

pub fn apt_install(packages: &[&str]) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    ensure!(
        tools::on_path("apt-get").is_some(),
        "install these first (Debian's names): {}",
        packages.join(" ")
    );
    eprintln!("Installing {}", packages.join(" "));
    let install = r#"apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends "$@""#;
    process::run_quietly(
        wrapped(&root::wrapper()?, "sh").args(["-c", install, "sh"]).args(packages),
    )
}

/// Takes programs and their Debian packages.
pub fn install_missing(programs: &[(&str, &str)]) -> Result<()> {
    let missing = programs.iter().filter(|(program, _)| tools::on_path(program).is_none());
    apt_install(&missing.map(|(_, package)| *package).collect::<Vec<_>>())
}

pub fn install_java() -> Result<()> {
    install_missing(&[("jcmd", "default-jdk-headless"), ("mvn", "maven"), PROGRAMS[0]])
}

pub fn install_kerberos() -> Result<()> {
    install_missing(&[("krb5kdc", "krb5-kdc"), ("kadmin.local", "krb5-admin-server")])
}

/// Ozone, HDFS, Ceph, Garage and SeaweedFS.
pub fn fetch_other_servers() -> Result<()> {
    install_java()?;
    install_missing(&[("radosgw", "radosgw"), ("ceph-mon", "ceph-mon"), ("ceph-osd", "ceph-osd")])?;
    ozone::fetch()?;
    Product::PACKAGED.into_iter().try_for_each(|product| product.program().map(drop))
}

pub fn fetch_kubernetes() -> Result<()> {
    install_missing(&[("containerd", "containerd"), ("runc", "runc"), PROGRAMS[0]])?;
    install_missing(&[("/usr/lib/cni/ptp", "containernetworking-plugins")])?;
    [tools::etcd(), tools::helm(), tools::kubernetes("kubelet"), tools::kubernetes("kubectl")]
        .into_iter()
        .try_for_each(|found| found.map(drop))
}

pub fn install_packages() -> Result<()> {
    install_missing(&PROGRAMS)?;
    install_python()
}

pub fn install_python() -> Result<()> {
    let has_venv = output(Command::new("python3").args(["-c", "import ensurepip"])).is_ok();
    apt_install(if has_venv { &[] } else { &["python3-venv"] })
}

/// Runs one phase, and prints how long it took.
fn timed(phase: &str, run: impl FnOnce() -> Result<()>) -> Result<()> {
    let (start, outcome) = (Instant::now(), run());
    eprintln!("{phase} took {} s", start.elapsed().as_secs());
    outcome
}

/// Installs and downloads what comes ready to run. It mostly waits for the network.
fn download(long: bool) -> Result<()> {
    install_packages()?;
    for fetch in [
        tools::minio,
        tools::mc,
        tools::s5cmd,
        tools::python,
        tools::prometheus,
        tools::duckdb,
        tools::actionlint,
        || vm::OLDEST.kernel(),
    ] {
        fetch()?;
    }
    fetch_kubernetes()?;
    fetch_other_servers()?;
    if long {
        install_kerberos()?;
        Product::BUILT.into_iter().try_for_each(|product| product.program().map(drop))?;
    }
    [Role::Shell.class_path(), Role::Recon.class_path(), hdfs::class_path()]
        .into_iter()
        .try_for_each(|it| it.map(drop))
}

fn build_go_programs() -> Result<()> {
    let builds = [
        tools::newest_minio,
        tools::jaeger,
        tools::otel_collector,
        || go_server::build(go_server::OLDEST_GO),
        || go_server::build(go_server::NEWEST_GO),
    ];
    builds.into_iter().try_for_each(|build| build().map(drop))
}

pub fn run(filter: Option<String>, long: bool) -> Result<()> {
    ebpf::check_stamp()?;
    let features = long.then_some("--features=borehole-tests/long");
    std::thread::scope(|scope| {
        let others = [
            scope.spawn(|| timed("Downloading", || download(long))),
            scope.spawn(|| timed("Building the Go programs", build_go_programs)),
        ];
        let mut build = cargo("build --workspace --all-targets --locked");
        timed("Building the workspace", || process::run(build.args(features)))?;
        others.into_iter().try_for_each(|other| other.join().expect("a phase has panicked"))
    })?;
    let mut tests = as_root(&[])?;
    timed("Testing", || {
        process::run(tests.args(features).args(filter).args(["--", "--include-ignored"]))
    })
}

/// `cargo test`, which builds as the user and runs as root, with these `NAME=VALUE`.
pub fn as_root(variables: &[String]) -> Result<Command> {
    let mut tests = cargo("test --workspace --locked --no-fail-fast");
    let mut wrapper = root::wrapper()?;
    wrapper.extend(variables.iter().flat_map(|variable| ["env".into(), variable.clone()]));
    if !wrapper.is_empty() {
        tests.args(["--config", &format!("target.'cfg(unix)'.runner = {wrapper:?}")]);
    }
    Ok(tests)
}
