//! Profiles: the built-in ones, and the user's.

use std::{fs, process::Command};

use anyhow::Result;
use borehole_tests::{
    agent::{self, capture},
    process::{output, wait_for},
    servers::{minio::Minio, other_servers::Product},
    tools, workspace,
};

use crate::errors::{assert_one_line, outcome};

#[test]
fn an_iceberg_client_gives_tables_spans() -> Result<()> {
    let (weed, python) = (tools::seaweedfs()?, tools::python()?);
    let (server, catalog) = (Product::SeaweedFs.start()?, "http://127.0.0.1:8181");
    wait_for("the catalog", || Ok(ureq::get(format!("{catalog}/v1/config")).call().ok()))?;
    let script = "echo s3tables.bucket -create -name lake -account 000000000000 | $0 shell -master 127.0.0.1:9333";
    output(Command::new("sh").args(["-c", script]).arg(&weed))?;

    let mut log = String::new();
    let spans = capture(server.pid(), "", || {
        log = output(
            Command::new(&python)
                .arg(workspace().join("tests/clients/iceberg_client.py"))
                .args([catalog, "lake"]),
        )?;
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
    Ok(())
}

#[test]
fn an_entry_that_matches_nothing_is_reported_and_costs_only_itself() -> Result<()> {
    let minio = Minio::start()?;
    let (path, built_in) = (
        minio.dir.path().join("own.toml"),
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
    assert_eq!(listed.lines().count(), 26, "{listed}");
    for program in tools::both_minio_releases()? {
        let minio = Minio::start_with(&borehole_tests::servers::minio::Options {
            program: Some(program),
            ..Default::default()
        })?;
        let (code, report, _) = outcome(&[], &format!("doctor --pid {}", minio.pid()))?;
        assert!(code == 0 && report.contains("crypto/tls") && !report.contains("note"), "{report}");
    }
    Ok(())
}
