//! A server on tokio, hyper and rustls. curl's own report of each transfer is the witness.

use std::{collections::BTreeSet, fs, net::TcpStream, path::Path, process::Command};

use anyhow::Result;
use borehole_tests::{
    agent::{self, Agent},
    hosts::tls::certify,
    process::{Running, isolate_network, output},
    servers::tokio_server,
    spans::{Span, Spans},
};
use tempfile::TempDir;

const URL: &str = "https://127.0.0.1:8333/photos";
const REPORT: &str =
    "%{stderr}%{url} %{method} %{http_code} %{size_upload} %{size_download} %{local_port}\n";
const PROTOCOLS: [&str; 5] = [
    "--http1.1 --tls13-ciphers TLS_AES_256_GCM_SHA384",
    "--http1.1 --tls13-ciphers TLS_CHACHA20_POLY1305_SHA256",
    "--http1.1 --tls-max 1.2 --ciphers ECDHE-RSA-AES128-GCM-SHA256",
    "--http1.1 --tls-max 1.2 --ciphers ECDHE-RSA-CHACHA20-POLY1305",
    "--http2",
];

fn start(program: &Path) -> Result<(Running, TempDir)> {
    isolate_network()?;
    let dir = tempfile::tempdir()?;
    certify(dir.path())?;
    let mut server = Running::start(Command::new(program).current_dir(&dir))?;
    server.wait_until("it listened", |_| TcpStream::connect("127.0.0.1:8333").is_ok())?;
    Ok((server, dir))
}

fn curl(dir: &TempDir, arguments: &str) -> Result<Running> {
    let mut curl = Command::new("curl");
    curl.args(["--no-progress-meter", "--cacert", "public.crt", "-w", REPORT]);
    Running::start(curl.args(arguments.split(' ')).current_dir(dir))
}

/// The requests, in the form of curl's report.
fn reported(spans: &Spans) -> BTreeSet<String> {
    let requests = spans.of_type("S3");
    let fields = [
        "http.request.method",
        "http.response.status_code",
        "http.request.body.size",
        "http.response.body.size",
        "client.port",
    ];
    let line = |span: &Span| {
        assert_eq!([span.get("url.scheme"), span.get("borehole.incomplete")], ["https", ""]);
        format!("{URL}/{} {}", span.get("aws.s3.key"), fields.map(|it| span.get(it)).join(" "))
    };
    requests.map(line).collect()
}

fn each_transfer_has_its_span(program: &Path) -> Result<Spans> {
    let (server, dir) = start(program)?;
    let (mut agent, collector) = Agent::proxy(server.pid(), "")?;
    let mut transfers = BTreeSet::new();
    for (index, protocol) in PROTOCOLS.into_iter().enumerate() {
        for size in [10, 300_000] {
            fs::write(dir.path().join("object"), vec![b'x'; size])?;
            let urls = format!("{URL}/{index}-{size}-[1-24]");
            for upload in ["-T object ", ""] {
                let arguments = format!("{protocol} --parallel --parallel-max 16 {upload}{urls}");
                let mut curl = curl(&dir, &arguments)?;
                assert!(curl.wait()?.success(), "{}", curl.stderr());
                transfers.extend(curl.stderr().lines().map(String::from));
            }
        }
    }
    let said = agent.stop_after(|| Ok(()))?;
    let (spans, expected) = (collector.spans(), PROTOCOLS.len() * 2 * 24 * 2);
    let differing: Vec<_> = reported(&spans).symmetric_difference(&transfers).cloned().collect();
    assert_eq!((transfers.len(), differing), (expected, vec![]), "{said}");
    Ok(spans)
}

#[test]
fn each_transfer_has_its_span_under_every_cipher_and_both_versions_of_http() -> Result<()> {
    each_transfer_has_its_span(&tokio_server::of_workspace()?).map(drop)
}

#[cfg(feature = "long")]
#[test]
fn the_same_holds_with_ring_and_link_time_optimisation() -> Result<()> {
    let program = tokio_server::build_with_symbols(tokio_server::NEWER_TOKIO)?;
    let spans = each_transfer_has_its_span(&program)?;
    // HTTP/2's streams share the task that reads them, so their file calls have no request.
    let syncs = spans.named("os.fdatasync").filter(|it| spans.root(it).name == "s3.PutObject");
    let (linked, uploads) = (syncs.count(), (PROTOCOLS.len() - 1) * 2 * 24);
    assert!(linked * 100 >= 95 * uploads, "{linked} of {uploads}");
    Ok(())
}

#[test]
fn a_connection_that_is_older_than_the_agent_is_read_from_its_next_request() -> Result<()> {
    let (server, dir) = start(&tokio_server::of_workspace()?)?;
    let mut curl = curl(&dir, &format!("--http1.1 --rate 20/s {URL}/[1-100000]"))?;
    let done = |curl: &Running| curl.stderr().lines().map(String::from).collect::<Vec<_>>();
    curl.wait_until("it had connected", |curl| !done(curl).is_empty())?;
    let (mut agent, collector) = Agent::proxy(server.pid(), "")?;
    let next = done(&curl).len() + 1;
    curl.wait_until("it had sent ten more", |curl| done(curl).len() > next + 10)?;
    let transfers = done(&curl)[next..next + 10].iter().cloned().collect();
    curl.pause()?;
    agent.stop_after(|| Ok(()))?;
    let reported = reported(&collector.spans());
    assert!(reported.is_superset(&transfers), "{transfers:#?} {reported:#?}");
    Ok(())
}

#[test]
fn doctor_says_that_a_stripped_rustls_cannot_be_read() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let (built, stripped) = (tokio_server::of_workspace()?, dir.path().join("server"));
    output(Command::new("strip").arg("-o").arg(&stripped).arg(&built))?;
    for (program, verdict) in [(&built, "through rustls"), (&stripped, "is not stripped")] {
        let (server, _dir) = start(program)?;
        let said = agent::command(&[], &format!("doctor --pid {}", server.pid()))?.output()?;
        let said = String::from_utf8(said.stdout)?;
        assert!(said.contains(verdict), "{said}");
    }
    Ok(())
}
