//! Planted secrets and names are looked for in every byte that leaves the agent.

use std::os::unix::process::ExitStatusExt;

use anyhow::Result;
use borehole_tests::{
    agent::{self, Agent},
    collector::Collector,
    minio::{Minio, Options, PASSWORD, USER},
    process::{Running, Signal, bystander, wait_for},
    service::Service,
};
use sha2::{Digest, Sha256};

use crate::raw_client::RawClient;

#[test]
fn secrets_never_leave_and_names_do_not_under_redaction() -> Result<()> {
    let environment = vec![("MINIO_SCANNER_SPEED", "fastest".into())];
    let minio =
        Minio::start_with(&Options { host: "127.0.0.7", environment, ..Options::default() })?;
    let [hashed, dropped, plain] = [Collector::start()?, Collector::start()?, Collector::start()?];
    let environment = [
        ("BOREHOLE_LOG", "debug"),
        ("BOREHOLE_REDACT_KEY", "SECRET of the operator"),
        ("BOREHOLE_TARGET_ENDPOINT_dropped", &dropped.url),
        ("BOREHOLE_TARGET_ENDPOINT_plain", &plain.url),
    ];
    let mut service = Service::start(
        tempfile::tempdir()?,
        &format!("--pid {} --endpoint {} --redact", minio.pid(), hashed.url),
        &environment,
    )?;
    service.agent.await_tracing(1)?;
    service.ask("config set target:dropped redact=all=drop")?;
    service.ask("config set target:plain redact=off")?;

    std::fs::write(minio.folder.path().join("data"), "SECRET data ".repeat(1_500_000))?;
    for command in [
        "mb local/planted-bucket",
        "admin user add local planted-user SECRET-password",
        "admin policy attach local readwrite --user planted-user",
        "cp data local/planted-bucket/planted-folder/planted-key",
        "cp local/planted-bucket/planted-folder/planted-key local/planted-bucket/planted-copy",
        "cat local/planted-bucket/planted-copy",
        "ls local/planted-bucket/planted-folder/",
    ] {
        minio.mc(command)?;
    }
    let mut client = RawClient::connect(&minio.address)?;
    let presigned = "X-Amz-Credential=planted-user%2F20260101%2Fus-east-1%2Fs3%2Faws4_request&X-Amz-Signature=SECRET&X-Amz-Security-Token=SECRET";
    let headers = "X-Amz-Server-Side-Encryption-Customer-Key: SECRET\r\nX-Amz-Security-Token: SECRET\r\nX-Amz-Meta-Note: SECRET\r\n";
    client.ask(&format!("GET /planted-bucket/planted-missing?{presigned}"), headers)?;
    client.ask("POST /?Action=AssumeRoleWithLDAPIdentity&LDAPUsername=planted-user&LDAPPassword=SECRET&Version=2011-06-15", "Content-Length: 0\r\n")?;
    let scanned =
        || {
            plain.spans().all.iter().any(|span| {
                span.get("file.path").contains("buckets/planted-bucket/.usage-cache.bin")
            })
        };
    wait_for("the scanner", || Ok(scanned().then_some(())))?;
    minio.mc("rb --force local/planted-bucket")?;
    let said = service.ask("status")? + &service.ask("config get")? + &service.agent.stop()?;

    let upload_folder =
        format!("{:x}", Sha256::digest("planted-bucket/planted-folder/planted-key"));
    for name in ["planted", USER, "127.0.0.1", &upload_folder] {
        assert!(
            plain.has_seen(name) && !hashed.has_seen(name) && !dropped.has_seen(name),
            "{name}"
        );
    }
    for secret in ["SECRET", PASSWORD, "Signature"] {
        assert!(
            ![&hashed, &dropped, &plain].iter().any(|collector| collector.has_seen(secret))
                && !said.contains(secret),
            "{secret}"
        );
    }
    assert!(!said.contains("planted"), "{said}");

    // Hashes still tie a request to its files, and the drive stays readable.
    let (hashed, dropped) = (hashed.spans(), dropped.spans());
    let get = hashed.all.iter().find(|span| span.name == "s3.GetObject").unwrap();
    let metadata = format!(
        "{}/d1/{}/{}/xl.meta",
        minio.drives.display(),
        get.get("aws.s3.bucket"),
        get.get("aws.s3.key")
    );
    assert!(hashed.all.iter().any(|span| span.get("file.path") == metadata), "{metadata}");
    assert!(
        dropped.of_type("S3").count() > 10
            && dropped.all.iter().all(|span| span.line(&[
                "aws.s3.bucket",
                "aws.s3.key",
                "user.id",
                "client.address"
            ]) == span.name)
    );
    Ok(())
}

#[test]
fn an_agent_that_crashes_leaves_no_core_dump_whatever_its_limit() -> Result<()> {
    let (server, folder) = (bystander()?, tempfile::tempdir()?);
    let wrapper = ["prlimit".into(), "--core=unlimited".into()];
    let mut command = agent::command(&wrapper, &format!("watch --type s3 --pid {}", server.pid()))?;
    let mut agent = Agent(Running::start(command.current_dir(&folder))?);
    agent.await_tracing(1)?;
    agent.0.signal(Signal::ABORT)?;
    let status = agent.0.wait()?;
    assert_eq!((status.signal(), status.core_dumped()), (Some(Signal::ABORT.as_raw()), false));
    Ok(())
}
