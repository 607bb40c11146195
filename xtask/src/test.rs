//! `cargo xtask test`: gets what the tests need, and runs them.

use std::process::Command;

use anyhow::{Result, ensure};
use borehole_tests::{
    go_server, hdfs,
    other_servers::Product,
    ozone::{self, Role},
    process::{self, output, wrapped},
    tools, vm,
};

use crate::{cargo::cargo, ebpf, root};

/// Programs that tests run, and their Debian packages.
const PROGRAMS: [(&str, &str); 15] = [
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
    ("qemu-system-x86_64", "qemu-system-x86"),
    ("strace", "strace"),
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
    process::run(wrapped(&root::wrapper()?, "sh").args(["-c", install, "sh"]).args(packages))
}

/// Takes programs and their Debian packages.
pub fn install_missing(programs: &[(&str, &str)]) -> Result<()> {
    let missing = programs.iter().filter(|(program, _)| tools::on_path(program).is_none());
    apt_install(&missing.map(|(_, package)| *package).collect::<Vec<_>>())
}

pub fn install_java() -> Result<()> {
    install_missing(&[("jcmd", "default-jdk-headless"), ("mvn", "maven"), PROGRAMS[0]])
}

/// Ozone, HDFS, Ceph, Garage and SeaweedFS.
pub fn fetch_other_servers() -> Result<()> {
    install_java()?;
    install_missing(&[("radosgw", "radosgw"), ("ceph-mon", "ceph-mon"), ("ceph-osd", "ceph-osd")])?;
    ozone::fetch()?;
    Product::ALL.into_iter().try_for_each(|product| product.program().map(drop))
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

pub fn run(filter: Option<String>, long: bool) -> Result<()> {
    ebpf::check_stamp()?;
    install_packages()?;
    for fetch in [
        tools::minio,
        tools::newest_minio,
        tools::mc,
        tools::s5cmd,
        tools::python,
        tools::jaeger,
        tools::otel_collector,
        tools::prometheus,
        tools::actionlint,
        || go_server::build(go_server::OLDEST_GO),
        || go_server::build(go_server::NEWEST_GO),
        || vm::OLDEST.kernel(),
    ] {
        fetch()?;
    }
    fetch_kubernetes()?;
    fetch_other_servers()?;
    if long {
        install_missing(&[("krb5kdc", "krb5-kdc"), ("kadmin.local", "krb5-admin-server")])?;
    }
    for class_path in [Role::Shell.class_path(), Role::Recon.class_path(), hdfs::class_path()] {
        class_path?;
    }
    let features = long.then_some("--features=borehole-tests/long");
    process::run(cargo("build --workspace --all-targets --locked").args(features))?;
    process::run(as_root(&[])?.args(features).args(filter).args(["--", "--include-ignored"]))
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
