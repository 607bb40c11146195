//! The client behind a real nginx.

use std::{fs, path::Path, process::Command};

use anyhow::Result;
use borehole_tests::{
    agent::{self, capture},
    clients::workload::Workload,
    process::{Running, free_port, output, wait_for},
    servers::minio::Minio,
};

use crate::history::left_on;

/// Starts nginx with one server. `rest` says how it answers.
fn start_nginx(dir: &Path, listen: &str, rest: &str) -> Result<Running> {
    let settings = format!(
        "daemon off; master_process off; pid nginx.pid; events {{}}
        http {{ access_log off; client_body_temp_path a; proxy_temp_path b; fastcgi_temp_path c; uwsgi_temp_path d; scgi_temp_path e;
        server {{ listen {listen}; location / {{ {rest} }} }} }}"
    );
    fs::write(dir.join("nginx.conf"), settings)?;
    Running::start(Command::new("nginx").args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(dir))
}

#[test]
fn a_proxy_protocol_header_does_not_cost_the_first_request() -> Result<()> {
    let (dir, address) = (tempfile::tempdir()?, format!("127.0.0.1:{}", free_port()?));
    let mut nginx = start_nginx(dir.path(), &format!("{address} proxy_protocol"), "return 204;")?;
    let mut curl = Command::new("curl");
    curl.args([
        "--fail",
        "--noproxy",
        "*",
        "--haproxy-protocol",
        &format!("http://{address}/b/[1-2]"),
    ]);
    nginx.wait_until("nginx was ready", |_| output(&mut curl).is_ok())?;
    let spans = capture(nginx.pid(), "--type s3", || output(&mut curl).map(drop))?;
    let seen = spans.all.iter().map(|span| span.line(&["aws.s3.key", "http.response.status_code"]));
    assert_eq!(seen.collect::<Vec<_>>(), ["s3.GetObject 1 204", "s3.GetObject 2 204"]);
    Ok(())
}

#[test]
fn only_a_trusted_proxy_names_the_client_and_a_client_cannot_choose_its_name() -> Result<()> {
    let (minio, dir, port) = (Minio::start()?, tempfile::tempdir()?, free_port()?);
    let forward = format!(
        "proxy_pass {}; proxy_bind 127.0.0.2; proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;",
        minio.url()
    );
    let mut nginx = start_nginx(dir.path(), &format!("127.0.0.1:{port}"), &forward)?;
    let proxy = format!("http://127.0.0.1:{port}");
    nginx.wait_until("nginx was ready", |_| output(&mut minio.curl("", &proxy)).is_ok())?;
    let seen = |flags: &str| {
        let spans = capture(minio.pid(), &format!("--type s3 {flags}"), || {
            [format!("{proxy}/photos/proxied"), format!("{}/photos/direct", minio.url())]
                .iter()
                .try_for_each(|url| {
                    output(
                        &mut minio
                            .curl("--interface 127.0.0.7 --header X-Forwarded-For:10.6.6.6", url),
                    )
                    .map(drop)
                })
        })?;
        let line = |span: &borehole_tests::spans::Span| {
            ["aws.s3.key", "client.address", "network.peer.address"]
                .map(|name| span.get(name))
                .join(" ")
        };
        anyhow::Ok(spans.all.iter().map(line).collect::<Vec<_>>())
    };
    assert_eq!(seen("")?, ["proxied 127.0.0.2 ", "direct 127.0.0.7 "]);
    assert_eq!(
        seen("--trusted-proxies 127.0.0.0/30 --client 127.0.0.7")?,
        ["proxied 127.0.0.7 127.0.0.2", "direct 127.0.0.7 "]
    );
    Ok(())
}

#[test]
fn doctor_status_and_analyze_tell_of_a_proxy_that_is_not_trusted() -> Result<()> {
    let (minio, dir, address) =
        (Minio::start()?, tempfile::tempdir()?, format!("127.0.0.1:{}", free_port()?));
    let forward = format!(
        "proxy_pass {}; proxy_bind 127.0.0.2; proxy_set_header X-Forwarded-For $remote_addr;",
        minio.url()
    );
    let mut nginx = start_nginx(dir.path(), &address, &forward)?;
    nginx.wait_until("nginx was ready", |_| {
        output(&mut minio.curl("", &format!("http://{address}"))).is_ok()
    })?;
    let downloads =
        Workload { signer: None, ..Workload::new("GET", "key", 0).at(1, 30).from(7, "curl") };
    let _clients = downloads.start(&[address], &mut fastrand::Rng::with_seed(1));
    const ADVICE: &str = "--trusted-proxies 127.0.0.2";
    let doctor = output(&mut agent::command(&[], &format!("doctor --pid {}", minio.pid()))?)?;
    assert!(doctor.contains(ADVICE), "{doctor}");

    let service = left_on(&minio, "")?;
    for command in ["status", "analyze --json"] {
        wait_for(command, || Ok(service.ask(command).ok().filter(|it| it.contains(ADVICE))))?;
    }
    let frame = service.ask_json(&format!("top --once {ADVICE}"))?;
    assert!(
        frame["usage"]
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["by"] == "client" && it["name"] == "127.0.0.7"),
        "{frame:#}"
    );
    service.ask("config set agent trusted_proxies=127.0.0.2")?;
    service.await_rows("client:=127.0.0.7", 1)?;
    wait_for("the advice to go", || Ok((!service.ask("status")?.contains(ADVICE)).then_some(())))
}
