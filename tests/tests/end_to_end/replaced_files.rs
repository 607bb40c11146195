//! A program or a library that is overwritten by another build, in the same inode and with the
//! same modification time.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::Write,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
    process::Command,
    time::UNIX_EPOCH,
};

use anyhow::Result;
use borehole_tests::{
    backends::collector::Collector,
    hosts::pid_namespace::PidNamespace,
    process::{Running, output, wait_for},
    servers::go_server::{self, GoServer, NEWEST_GO, OLDEST_GO},
    service::Service,
};

use crate::go_checks::assert_whole;

/// It does not truncate, which would also empty the pages of a process that has the file mapped.
fn overwrite(path: &Path, build: &Path) -> Result<()> {
    let mut options = File::options();
    options.write(true).create(true).mode(0o755);
    // A program's file is busy until the last thread of its process has gone.
    let mut file = wait_for("the file to be free", || Ok(options.open(path).ok()))?;
    file.write_all(&fs::read(build)?)?;
    Ok(file.set_modified(UNIX_EPOCH)?)
}

#[test]
fn a_program_that_is_overwritten_between_runs_is_analysed_again() -> Result<()> {
    let builds = [go_server::build(OLDEST_GO)?, go_server::build(NEWEST_GO)?];
    let (namespace, collector, dir) =
        (PidNamespace::new()?, Collector::start()?, tempfile::tempdir()?);
    let program = dir.path().join("replaced");
    let selectors = format!("--exe replaced {}", go_server::profile_flag());
    let (mut agent, mut log) = (namespace.run(&selectors, &collector)?, Vec::new());
    for (index, build) in builds.iter().enumerate() {
        overwrite(&program, build)?;
        let server = GoServer::start(&namespace.enter, &program)?;
        agent.await_tracing(index + 1)?;
        log.extend(server.upload("2", &index.to_string())?);
        collector.await_request("s3.PutObject", &index.to_string())?;
    }
    agent.stop()?;
    assert_whole(&collector.spans(), &log);
    Ok(())
}

/// The offsets in a library at which a process has other bytes than the file has.
fn breakpoints(pid: u32, library: &Path) -> Result<BTreeSet<u64>> {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps"))?;
    let is_code = |line: &&str| line.contains(" r-xp ") && line.ends_with("libssl.so");
    let fields: Vec<_> = maps.lines().find(is_code).unwrap().split(['-', ' ']).collect();
    let [start, end, offset] = [0, 1, 4].map(|at| u64::from_str_radix(fields[at], 16).unwrap());
    let mut loaded = vec![0; (end - start) as usize];
    File::open(format!("/proc/{pid}/mem"))?.read_exact_at(&mut loaded, start)?;
    let stored = fs::read(library)?;
    let differs = |at: &u64| stored[*at as usize] != loaded[(at - offset) as usize];
    Ok((offset..offset + end - start).filter(differs).collect())
}

/// The offsets of the entries and the returns of a library's functions, according to objdump.
fn entries_and_returns(library: &Path) -> Result<BTreeSet<u64>> {
    let listing = output(Command::new("objdump").args(["-d", "--no-show-raw-insn"]).arg(library))?;
    let is_site = |line: &&str| line.ends_with(">:") || line.contains("\tret");
    let address = |line: &str| u64::from_str_radix(line.trim().split([' ', ':']).next()?, 16).ok();
    Ok(listing.lines().filter(is_site).filter_map(address).collect())
}

#[test]
fn a_library_that_is_overwritten_before_the_attach_gets_probes_only_at_its_own_sites() -> Result<()>
{
    let dir = tempfile::tempdir()?;
    let function = |name| format!("int {name}(int *a) {{ return a ? *a : 1; }}\n");
    fs::write(dir.path().join("a.c"), ["SSL_read", "SSL_write"].map(function).concat())?;
    let [old, new] = ["-O0", "-O1"].map(|level| dir.path().join(level));
    for build in [&old, &new] {
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-nostdlib", "a.c"]).arg(build.file_name().unwrap()).arg("-o");
        output(cc.arg(build).current_dir(&dir))?;
    }
    assert_ne!(entries_and_returns(&old)?, entries_and_returns(&new)?);
    let library = dir.path().join("libssl.so");
    overwrite(&library, &old)?;
    // It never calls the library, so a probe in the wrong place would do it no harm.
    let process = Running::start(Command::new("sleep").arg("600").env("LD_PRELOAD", &library))?;

    // With no target, the agent analyses the library and attaches nothing.
    let (pid, collector) = (process.pid(), Collector::start()?);
    let mut service =
        Service::start(tempfile::tempdir()?, &format!("--pid {pid} --history off"), &[])?;
    wait_for(
        "OpenSSL",
        || Ok((service.status()?["servers"][0]["tls"] == "OpenSSL").then_some(())),
    )?;
    assert_eq!(breakpoints(pid, &library)?, BTreeSet::new());

    overwrite(&library, &new)?;
    service.ask(&format!("config set target:late endpoint={}", collector.url))?;
    service.agent.await_tracing(1)?;
    assert_eq!(breakpoints(pid, &library)?, entries_and_returns(&new)?);
    Ok(())
}
