//! Versity, servers on two releases of tokio, and the faults of servers other than MinIO and Ozone.

use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    process::Command,
    thread::sleep,
    time::Duration,
};

use anyhow::Result;
use borehole_tests::{
    backends::collector::Collector,
    bench::accuracy,
    faults::slow_drive::SlowDrive,
    hosts::pid_namespace::PidNamespace,
    process::{Running, isolate_network, output, turn, wait_for, wrapped},
    recording::Recording,
    servers::{
        minio::BUCKET,
        other_servers::Product,
        tokio_server::{NEWER_TOKIO, OLDER_TOKIO},
    },
    service::Service,
    spans::Span,
};

#[test]
fn versity_and_two_releases_of_tokio_have_their_file_calls_under_their_requests() -> Result<()> {
    let _turn = turn();
    let products = [Product::Versity, Product::Tokio(OLDER_TOKIO), Product::Tokio(NEWER_TOKIO)];
    products.iter().try_for_each(|product| product.program().map(drop))?;
    for product in products {
        let (score, _) = accuracy::other_servers::measure(&product.start()?, 200)?;
        println!("{product:?}\n{score}");
        assert_eq!(score.shortfalls(), [""; 0]);
    }
    Ok(())
}

#[test]
fn a_request_to_seaweedfs_is_one_trace_across_four_nodes() -> Result<()> {
    let _turn = turn();
    let (score, spans) =
        accuracy::other_servers::measure(&Product::SeaweedFsOnNodes.start()?, 200)?;
    println!("{score}");
    assert_eq!(score.shortfalls(), [""; 0]);
    spans.assert_has(&["s3.PutObject > grpc.CreateEntry > grpc.CreateEntry > os.write"]);
    Ok(())
}

/// The witness is the file's name, which the server takes from a hash of the request's path.
#[test]
fn in_slots_each_sampled_upload_to_a_tokio_server_has_its_own_sync() -> Result<()> {
    let _turn = turn();
    let server = Product::Tokio(NEWER_TOKIO).start()?;
    let (collector, pid) = (Collector::start()?, server.pid());
    let flags =
        format!("--pid {pid} --endpoint {} --sample-rate 0.05 --slot-period 1s", collector.url);
    let mut service = Service::start(tempfile::tempdir()?, &flags, &[])?;
    service.agent.await_tracing(1)?;
    let urls = format!("{}/{BUCKET}/[1-1000000]", server.s3.endpoint);
    let uploads = "--silent --parallel --parallel-max 16 --request PUT --data x";
    let load = Running::start(Command::new("curl").args(uploads.split(' ')).arg(urls))?;
    wait_for("slots", || {
        Ok((service.status()?["deep_tier"]["slots"].as_u64() > Some(10)).then_some(()))
    })?;
    load.pause()?;
    service.agent.stop_after(|| Ok(()))?;

    let (spans, mut linked) = (collector.spans(), 0);
    for upload in spans.named("s3.PutObject") {
        let mut hasher = DefaultHasher::new();
        format!("/{BUCKET}/{}", upload.get("aws.s3.key")).hash(&mut hasher);
        let file = format!("/{:x}.object", hasher.finish());
        let calls: Vec<_> = spans.below(upload).filter(|it| it.is("OS")).collect();
        assert!(calls.iter().all(|it| it.get("file.path").ends_with(&file)), "{calls:#?}");
        linked += usize::from(calls.iter().any(|it| it.name == "os.fdatasync"));
    }
    let kept = spans.named("s3.PutObject").count();
    println!("{linked} of {kept} uploads have their sync");
    assert!(kept > 100 && linked * 100 >= kept * 95);
    Ok(())
}

/// RustFS is known by its program's name, so the project's own server can stand in for it.
#[test]
fn versity_and_rustfs_are_found_without_a_selector() -> Result<()> {
    let (dir, versity) = (tempfile::tempdir()?, Product::Versity.program()?);
    let rustfs = dir.path().join("rustfs");
    output(Command::new("cp").arg(Product::Tokio(NEWER_TOKIO).program()?).arg(&rustfs))?;
    isolate_network()?;
    let (namespace, collector) = (PidNamespace::new()?, Collector::start()?);
    let mut agent = namespace.run("", &collector)?;
    let flags = format!("--access someone --secret password posix {}", dir.path().display());
    for (program, flags, name) in [(versity, &*flags, "versitygw"), (rustfs, "", "rustfs")] {
        let mut command = wrapped(&namespace.enter, program);
        let _server = Running::start(command.args(flags.split_whitespace()))?;
        agent.0.wait_until(name, |it| it.stderr().contains(&format!("tracing {name} (pid")))?;
    }
    Ok(())
}

#[test]
fn each_major_fault_on_a_mapped_file_is_under_its_request_with_its_block_reads() -> Result<()> {
    let _turn = turn();
    let dir = tempfile::tempdir()?;
    let drive = SlowDrive::mount(dir.path())?;
    let server = Product::Tokio(NEWER_TOKIO).start_in(dir.path())?;
    let load = |actions| server.s3.boto3("key_load.py", &format!("{actions} {BUCKET} 0 64 16"));
    let recording = Recording::reserve()?;
    let mut agent = server.trace(&format!("record -o {recording}"))?;
    load("write")?;
    let evict = "-name *.object -exec dd if={} iflag=nocache count=0 status=none ;";
    output(Command::new("find").arg(dir.path()).args(evict.split(' ')))?;
    let major_faults = || {
        let stat = fs::read_to_string(format!("/proc/{}/stat", server.pid()))?;
        anyhow::Ok(stat.split(' ').nth(11).unwrap_or_default().parse::<u64>()?)
    };
    let before = major_faults()?;
    agent.stop_after(|| load("read").map(drop))?;

    let spans = recording.spans()?;
    let faults: Vec<_> = spans.named("os.page_fault").collect();
    assert_eq!([faults.iter().map(|it| it.count()).sum(), major_faults()? - before], [64; 2]);
    for fault in faults {
        let key = spans.root(fault).get("aws.s3.key");
        assert!(key.len() > 1 && fs::read(fault.get("file.path"))?.starts_with(key.as_bytes()));
        let is_read =
            |it: &Span| it.line(&["system.device"]) == format!("disk.read {}", drive.device);
        assert!(spans.below(fault).any(is_read), "{fault:?}");
    }
    Ok(())
}

/// The drive is mounted so that each write waits for it, since none of these servers syncs by default.
fn names_a_slow_drive_and_nothing_else(product: Product) -> Result<()> {
    let _turn = turn();
    let dir = tempfile::tempdir()?;
    let drive = SlowDrive::mount(dir.path())?;
    let server = product.start_in(dir.path())?;
    output(Command::new("mount").args(["-o", "remount,sync"]).arg(dir.path()))?;
    let [healthy, slow] = [0, 100].map(|delay| {
        let recordings = Recording::at_both_rates(
            |arguments| server.trace(arguments),
            || {
                server.s3.with_steady_load(|| {
                    drive.set_delay(delay);
                    sleep(Duration::from_secs(6));
                    drive.set_delay(0);
                    Ok(())
                })
            },
        )?;
        recordings
            .iter()
            .map(|it| Ok(it.analyze("")?["findings"].take()))
            .collect::<Result<Vec<_>>>()
    });
    assert_eq!(healthy?, [serde_json::json!([]), serde_json::json!([])]);
    for findings in slow? {
        let sentence = findings[0]["sentence"].as_str().unwrap_or_default();
        println!("{sentence}");
        assert!(
            findings[0]["cause"] == "slow-drive" && sentence.contains(&drive.device),
            "{findings:#}"
        );
    }
    Ok(())
}

#[test]
fn garages_slow_drive_is_named() -> Result<()> {
    names_a_slow_drive_and_nothing_else(Product::Garage)
}

#[test]
fn seaweedfs_slow_drive_is_named() -> Result<()> {
    names_a_slow_drive_and_nothing_else(Product::SeaweedFsApart)
}

#[test]
fn versitys_slow_drive_is_named() -> Result<()> {
    names_a_slow_drive_and_nothing_else(Product::Versity)
}
