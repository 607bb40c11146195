//! Finds the real programs that the rig runs, and fetches those that are missing into a cache.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::process::{output, run_quietly};

const PYTHON_PACKAGES: &[&str] = &[
    "boto3==1.45.8",
    "opentelemetry-exporter-otlp-proto-http==1.45.0",
    "opentelemetry-instrumentation-urllib3==0.66b0",
    "opentelemetry-sdk==1.45.0",
    "pyiceberg==0.12.0",
];
const NEWEST_MINIO: &str = "github.com/minio/minio@v0.0.0-20260212201848-7aac2a2c5b7c";
pub const MINIO_WITH_GO_1_20: &str = "2023.08.23";
/// Its calls between nodes give their time as a date, to the second.
pub const MINIO_WITH_DATED_CALLS: &str = "2024.02.06";
const USUAL_MINIO: &str = "2025.01.20";
const MC_VERSION: &str = "2025.08.13";
const MC: &str = "github.com/minio/mc@RELEASE.2025-08-13T08-35-41Z";
const VERSITY: &str = "github.com/versity/versitygw/cmd/versitygw@v1.8.0";
const JAEGER: &str = "github.com/jaegertracing/jaeger";
const JAEGER_VERSION: &str = "v1.75.0";
const COLLECTOR_VERSION: &str = "v0.165.0";
/// The linker drops the debug information, so the compiler need not make it.
const NO_DWARF: &str = "-gcflags=all=-dwarf=false";
/// The Collector's builder has the same flags. Go's cache then shares the programs' common packages.
const GO_BUILD_FLAGS: [&str; 3] = ["-trimpath", "-ldflags=-s -w", NO_DWARF];

/// `$BOREHOLE_CACHE`, or `borehole` in the user's cache directory.
pub fn cache() -> Result<PathBuf> {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    let user_cache = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    let dir = variable("BOREHOLE_CACHE").or_else(|| Some(user_cache?.join("borehole")));
    dir.context("there is no home directory; set BOREHOLE_CACHE")
}

pub fn on_path(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH")?;
    let dirs = env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    dirs.map(|dir| dir.join(name)).find(|file| file.is_file())
}

/// The cache's directory `name`, which `fill` makes unless it has done so to the end before.
pub fn cached(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let (cache, done) = (cache()?, ".complete");
    let dir = cache.join(name);
    if dir.join(done).exists() {
        return Ok(dir);
    }
    fs::create_dir_all(&cache)
        .with_context(|| format!("cannot create {cache:?}; set BOREHOLE_CACHE"))?;
    let lock = fs::File::create(cache.join(format!("{name}.lock")))?;
    lock.lock()?;
    if !dir.join(done).exists() {
        eprintln!("Getting {name} into {}", dir.display());
        if dir.exists() {
            fs::remove_dir_all(&dir)?;
        }
        fill(&dir).with_context(|| format!("cannot get {name}"))?;
        fs::write(dir.join(done), "")?;
    }
    Ok(dir)
}

fn conda_client() -> Option<PathBuf> {
    ["micromamba", "mamba", "conda"].into_iter().find_map(on_path)
}

/// A command that installs conda-forge packages into `dir`, if a conda client is at hand.
pub fn conda_create(dir: &Path) -> Option<Command> {
    let mut command = Command::new(conda_client()?);
    command
        .args(["create", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"])
        .arg(dir);
    Some(command)
}

/// Copies a program into `dir`. Uprobes belong to a file, so a server that shared its program with
/// another would pay for that one's tracer.
pub fn copy_program(program: &Path, dir: &Path) -> Result<PathBuf> {
    // A process that this one forks must not inherit a descriptor for writing the copy.
    output(Command::new("cp").arg(program).arg(dir))?;
    Ok(dir.join(program.file_name().context("the program has no name")?))
}

/// A command for Go. Its compiler is much faster with a larger heap.
fn go(needed_for: &str) -> Result<Command> {
    let go =
        on_path("go").with_context(|| format!("install Go, so that {needed_for} can be built"))?;
    let mut command = Command::new(go);
    command.env("GOGC", "400");
    Ok(command)
}

fn go_install(name: &str, source: &str, dir: &Path) -> Result<()> {
    run_quietly(go(name)?.arg("install").args(GO_BUILD_FLAGS).arg(source).env("GOBIN", dir))
}

/// conda-forge's build of this version. A program on `PATH` stands in only without a conda client.
fn conda_program(name: &str, package: &str, version: &str) -> Result<PathBuf> {
    let dir = cached(&format!("{package}-{version}"), |dir| {
        let missing = format!("install micromamba, or put {name} ({version} or later) on PATH");
        run_quietly(conda_create(dir).context(missing)?.arg(format!("{package}={version}")))
    });
    match on_path(name) {
        Some(own) if dir.is_err() && conda_client().is_none() => Ok(own),
        _ => Ok(dir?.join("bin").join(name)),
    }
}

/// The same for a Go program, which is built from source without a conda client.
fn go_program(name: &str, conda_package: &str, version: &str, source: &str) -> Result<PathBuf> {
    let dir = cached(&format!("{conda_package}-{version}"), |dir| match conda_create(dir) {
        Some(mut conda) => run_quietly(conda.arg(format!("{conda_package}={version}"))),
        None => go_install(name, source, &dir.join("bin")),
    })?;
    Ok(dir.join("bin").join(name))
}

/// The release that most tests use. Without a conda client, it is the newest one.
pub fn minio() -> Result<PathBuf> {
    minio_release(USUAL_MINIO).or_else(|error| match conda_client() {
        Some(_) => Err(error),
        None => newest_minio(),
    })
}

/// Two different releases. It fails if only one can be had.
pub fn both_minio_releases() -> Result<[PathBuf; 2]> {
    Ok([minio_release(USUAL_MINIO)?, newest_minio()?])
}

/// The release of February 2026, which comes only as source.
pub fn newest_minio() -> Result<PathBuf> {
    let dir = cached("minio-2026-02", |dir| go_install("the newest MinIO", NEWEST_MINIO, dir))?;
    Ok(dir.join("minio"))
}

/// conda-forge's build of the release of this date.
pub fn minio_release(date: &str) -> Result<PathBuf> {
    let dir = cached(&format!("minio-{date}"), |dir| {
        let mut conda = conda_create(dir).context("install micromamba, for older MinIOs")?;
        run_quietly(conda.arg(format!("minio-server={date}")))
    })?;
    Ok(dir.join("bin/minio"))
}

/// The newest MinIO and the mc that it depends on, for another architecture than this machine's.
pub fn foreign_minio(architecture: &str) -> Result<[PathBuf; 2]> {
    let dir = cached(&format!("minio-and-mc-2026-02-{architecture}"), |dir| {
        fs::create_dir_all(dir)?;
        let go = |arguments: &[&str]| {
            let target = [("GOARCH", architecture), ("CGO_ENABLED", "0")];
            run_quietly(go("MinIO")?.args(arguments).envs(target).current_dir(dir))
        };
        go(&["mod", "init", "servers"])?;
        go(&["mod", "edit", "-require", NEWEST_MINIO])?;
        ["github.com/minio/minio", "github.com/minio/mc"].into_iter().try_for_each(|package| {
            go(&[&["build", "-mod=mod"], &GO_BUILD_FLAGS[..], &[package]].concat())
        })
    })?;
    Ok(["minio", "mc"].map(|name| dir.join(name)))
}

pub fn seaweedfs() -> Result<PathBuf> {
    conda_program("weed", "seaweedfs", "4.18")
}

pub fn garage() -> Result<PathBuf> {
    conda_program("garage", "garage", "2.2")
}

/// Versity's gateway, which comes only as source.
pub fn versity() -> Result<PathBuf> {
    let dir = cached("versitygw-1.8.0", |dir| go_install("Versity", VERSITY, dir))?;
    Ok(dir.join("versitygw"))
}

pub fn etcd() -> Result<PathBuf> {
    conda_program("etcd", "etcd", "3")
}

/// kubectl, the kubelet, or a part of the control plane.
pub fn kubernetes(name: &str) -> Result<PathBuf> {
    let package = if name == "kubectl" { "kubernetes-client" } else { "kubernetes-server" };
    conda_program(name, package, "1.34")
}

pub fn helm() -> Result<PathBuf> {
    conda_program("helm", "kubernetes-helm", "4")
}

pub fn actionlint() -> Result<PathBuf> {
    conda_program("actionlint", "actionlint", "1")
}

pub fn prometheus() -> Result<PathBuf> {
    conda_program("prometheus", "prometheus", "2.34")
}

pub fn duckdb() -> Result<PathBuf> {
    conda_program("duckdb", "duckdb-cli", "1.5")
}

pub fn mc() -> Result<PathBuf> {
    go_program("mc", "minio-client", MC_VERSION, MC)
}

/// A client built on the AWS SDK for Go.
pub fn s5cmd() -> Result<PathBuf> {
    go_program("s5cmd", "s5cmd", "2.3.0", "github.com/peak/s5cmd/v2@v2.3.0")
}

/// A Python that has boto3, PyIceberg and OpenTelemetry's SDK.
pub fn python() -> Result<PathBuf> {
    let dir = cached(&format!("python-{:.8x}", Sha256::digest(PYTHON_PACKAGES.concat())), |dir| {
        run_quietly(Command::new("python3").args(["-m", "venv"]).arg(dir))?;
        run_quietly(Command::new(dir.join("bin/pip")).arg("install").args(PYTHON_PACKAGES))
    })?;
    Ok(dir.join("bin/python"))
}

/// Jaeger, built with the few parts that the tests use.
pub fn jaeger() -> Result<PathBuf> {
    if let Some(path) = on_path("jaeger").filter(|_| on_path("go").is_none()) {
        return Ok(path);
    }
    let dir = cached(&format!("jaeger-{JAEGER_VERSION}"), |dir| {
        fs::create_dir_all(dir)?;
        let go = |arguments: &[&str]| run_quietly(go("Jaeger")?.args(arguments).current_dir(dir));
        fs::write(dir.join("main.go"), include_str!("jaeger.go"))?;
        // Only a package below Jaeger's own command may import its parts.
        go(&["mod", "init", &format!("{JAEGER}/cmd/jaeger/tests")])?;
        go(&["mod", "edit", "-require", &format!("{JAEGER}@{JAEGER_VERSION}")])?;
        go(&[&["build", "-mod=mod", "-o", "jaeger"], &GO_BUILD_FLAGS[..]].concat())
    })?;
    Ok(dir.join("jaeger"))
}

/// The OpenTelemetry Collector, built with the few parts that the tests use.
pub fn otel_collector() -> Result<PathBuf> {
    if let Some(path) = on_path("otelcol-contrib").filter(|_| on_path("go").is_none()) {
        return Ok(path);
    }
    let dir = cached(&format!("otelcol-fleet-{COLLECTOR_VERSION}"), |dir| {
        let (core, contrib) = (
            "go.opentelemetry.io/collector",
            "github.com/open-telemetry/opentelemetry-collector-contrib",
        );
        let part = |module, name| serde_json::json!({ "gomod": format!("{module}/{name} {COLLECTOR_VERSION}") });
        let parts = serde_json::json!({
            "dist": { "name": "otelcol", "output_path": dir },
            "receivers": [part(core, "receiver/otlpreceiver"), part(contrib, "receiver/filelogreceiver")],
            "connectors": [part(contrib, "connector/otlpjsonconnector")],
            "processors": [part(core, "processor/memorylimiterprocessor")],
            "exporters": [part(core, "exporter/otlphttpexporter"), part(contrib, "exporter/fileexporter")],
        });
        fs::create_dir_all(dir)?;
        fs::write(dir.join("parts.yaml"), parts.to_string())?;
        let builder = format!("{core}/cmd/builder@{COLLECTOR_VERSION}");
        let mut build = go("the Collector")?;
        build.arg("run").args(GO_BUILD_FLAGS).arg(builder).current_dir(dir);
        run_quietly(build.args(["--config", "parts.yaml", &format!("-{NO_DWARF}")]))
    })?;
    Ok(dir.join("otelcol"))
}

/// conda-forge's Jaeger is older than OTLP, but it has the web interface.
pub fn jaeger_interface() -> Result<Option<PathBuf>> {
    let (name, program) = ("jaeger-query", "jaeger-query/bin/jaeger-query");
    if let Some(mut conda) = conda_create(&cache()?.join(name)) {
        cached(name, |_| run_quietly(conda.arg(name)))?;
    }
    Ok(Some(cache()?.join(program)).filter(|path| path.exists()))
}
