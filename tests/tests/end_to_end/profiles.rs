//! Servers that have no built-in profile, and profiles of the user's.

use std::{fs, process::Command};

use anyhow::Result;
use borehole_tests::{
    agent::{self, capture},
    minio::Minio,
    process::{Running, isolate_network, output},
    tools, workspace,
};

use crate::errors::{assert_one_line, outcome};

#[test]
fn an_iceberg_client_gives_tables_spans_and_the_example_profile_names_seaweedfs() -> Result<()> {
    let (weed, python, folder) = (tools::seaweedfs()?, tools::python()?, tempfile::tempdir()?);
    // It has many listeners, on fixed ports.
    isolate_network()?;
    let arguments = "server -dir . -ip 127.0.0.1 -s3 -s3.iam=false -s3.port.iceberg 8181 -master.volumeSizeLimitMB 16 -volume.max 100";
    let mut server =
        Running::start(Command::new(&weed).args(arguments.split(' ')).current_dir(&folder))?;
    let catalog = "http://127.0.0.1:8181";
    server.wait_until("the catalog was ready", |_| {
        ureq::get(format!("{catalog}/v1/config")).call().is_ok()
    })?;
    let script = "echo s3tables.bucket -create -name lake -account 000000000000 | $0 shell -master 127.0.0.1:9333";
    output(Command::new("sh").args(["-c", script]).arg(&weed))?;

    let (mut log, profile) = (String::new(), workspace().join("docs/examples/seaweedfs.toml"));
    let spans = capture(server.pid(), &format!("--profile {}", profile.display()), || {
        log = output(
            Command::new(&python)
                .arg(workspace().join("tests/clients/iceberg_client.py"))
                .args([catalog, "lake"]),
        )?;
        ureq::put("http://127.0.0.1:8333/photos").send("")?;
        ureq::put("http://127.0.0.1:8333/photos/cat").send(vec![b'x'; 100_000])?;
        Ok(())
    })?;
    let lines = |names: &'static [&str]| {
        spans.of_type("Tables").map(|span| span.line(names)).collect::<Vec<_>>()
    };
    let expected = [
        "tables.GetConfig",
        "tables.CreateNamespace lake",
        "tables.CreateTable lake sales",
        "tables.LoadTable lake sales/orders",
        "tables.DropTable lake sales/orders",
    ];
    assert_eq!(lines(&["aws.s3.bucket", "aws.s3.key"]), expected);
    assert_eq!(log.lines().count(), 4);
    for (logged, span) in log.lines().zip(spans.of_type("Tables").skip(1)) {
        assert!(
            logged.starts_with(span.get("http.request.method"))
                && logged.ends_with(span.get("http.response.status_code"))
        );
    }
    let upload = spans.request("s3.PutObject", "cat").unwrap();
    assert_eq!(upload.get("service.name"), "seaweedfs");
    assert!(
        spans.below(upload).any(|span| span.name == "storage.WriteVolumeNeedle"),
        "{:#?}",
        spans.below(upload).collect::<Vec<_>>()
    );
    Ok(())
}

#[test]
fn an_entry_that_matches_nothing_is_reported_and_costs_only_itself() -> Result<()> {
    let minio = Minio::start()?;
    let (path, built_in) = (
        minio.folder.path().join("own.toml"),
        fs::read_to_string(workspace().join("agent/profiles/minio.toml"))?,
    );
    let edited = built_in.replace("\"CreateFile\"", "\"CreateFiel\"").replace('\n', "\r\n");
    fs::write(&path, format!("\u{feff}{edited}"))?;
    let flag = format!("--profile {}", path.display());

    let (code, report, _) = outcome(&[], &format!("doctor --pid {} {flag}", minio.pid()))?;
    assert!(
        code == 0 && report.contains("their own spans: cmd.(*xlStorage).CreateFiel\n"),
        "{report}"
    );
    let spans = capture(minio.pid(), &flag, || minio.put("key", 500_000))?;
    let has = |name| {
        spans.below(spans.request("s3.PutObject", "key").unwrap()).any(|span| span.name == name)
    };
    assert_eq!(
        ["storage.CreateFile", "storage.RenameData", "os.fdatasync"].map(has),
        [false, true, true]
    );

    fs::write(&path, "service_name = 'x'\nlayer = 1\n")?;
    assert_one_line(
        &[],
        &format!("watch --pid {} {flag}", minio.pid()),
        2,
        &["own.toml", "line 2", "layers"],
    )
}

#[test]
fn types_lists_each_type_and_the_built_in_profile_fits_both_releases() -> Result<()> {
    let listed = output(&mut agent::command(&[], "types")?)?;
    assert_eq!(
        listed.lines().filter(|line| !line.contains("not in this version")).count(),
        24,
        "{listed}"
    );
    for program in [tools::minio()?, tools::newest_minio()?] {
        let minio = Minio::start_with(&borehole_tests::minio::Options {
            program: Some(program),
            ..Default::default()
        })?;
        let (code, report, _) = outcome(&[], &format!("doctor --pid {}", minio.pid()))?;
        assert!(code == 0 && report.contains("crypto/tls") && !report.contains("note"), "{report}");
    }
    Ok(())
}
