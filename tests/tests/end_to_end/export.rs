//! Delivery to collectors.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    process::Command,
    sync::mpsc,
    time::Duration,
};

use anyhow::Result;
use borehole_tests::{
    agent::{self, Agent},
    backends::{
        collector::{Answer, Collector, decode},
        jaeger::Jaeger,
    },
    faults::slow_drive::SlowDrive,
    process::{free_port, output, wait_for},
    recording::Recording,
    servers::minio::{Minio, Options, USER},
};

fn read_back_through_jaeger(protocol: &str, url: fn(&Jaeger) -> &str) -> Result<()> {
    // The kernel can skip the completions of the machine's own disk, as docs/limits.md says.
    let dir = tempfile::tempdir()?;
    let _drive = SlowDrive::mount(dir.path())?;
    let options = Options { drives: Some(dir.path().into()), ..Options::default() };
    let (minio, jaeger) = (Minio::start_with(&options)?, Jaeger::start(None)?);
    minio.local_file("file", 1_000_000)?;
    let mut agent = Agent::start(&format!(
        "proxy --pid {} --protocol {protocol} --endpoint {}",
        minio.pid(),
        url(&jaeger)
    ))?;
    minio.mc("cp file local/photos/by-mc")?;
    minio.s5cmd("cp file s3://photos/by-s5cmd")?;
    let log = minio.boto3("round_trip.py", "by-boto3")?;
    jaeger.await_request("s3.DeleteObject", "by-boto3")?;
    let closing = agent.stop()?;

    let spans = jaeger.spans("minio")?;
    assert!(
        closing.contains(&format!("; {} spans delivered", spans.all.len()))
            && !closing.contains("export_"),
        "{closing}"
    );
    assert_eq!(spans.dangling(), 0);
    for (key, client) in [("by-mc", "minio-go"), ("by-s5cmd", "aws-sdk-go"), ("by-boto3", "Boto3")]
    {
        let put = spans.request("s3.PutObject", key).unwrap();
        let seen = [
            "aws.s3.bucket",
            "http.response.status_code",
            "http.request.body.size",
            "user.id",
            "client.address",
            "process.pid",
        ];
        assert_eq!(
            seen.map(|name| put.get(name)),
            ["photos", "200", "1000000", USER, "127.0.0.1", &minio.pid().to_string()]
        );
        assert!(
            put.served && !put.failed && put.get("user_agent.original").contains(client),
            "{put:?}"
        );
        let lineages: Vec<_> = spans.below(put).map(|span| spans.lineage(span)).collect();
        let count = |tail: &str| {
            lineages
                .iter()
                .filter(|line| **line == format!("s3.PutObject > object.PutObject > {tail}"))
                .count()
        };
        assert_eq!(
            ["storage.CreateFile", "storage.CreateFile > os.fdatasync", "storage.RenameData"]
                .map(count),
            [4; 3]
        );
        let writes = count("storage.CreateFile > os.write > disk.write");
        assert!(writes >= 4, "{closing}{put:?}{lineages:#?}");
    }
    let get = spans.request("s3.GetObject", "by-boto3").unwrap();
    assert_eq!(
        ["aws.request_id", "http.response.status_code", "http.response.body.size"]
            .map(|name| get.get(name)),
        [&log[1].request_id, "206", "100"]
    );
    Ok(())
}

#[test]
fn jaeger_shows_the_tree_of_three_clients_over_http() -> Result<()> {
    read_back_through_jaeger("http/protobuf", |jaeger| &jaeger.http_url)
}

#[test]
fn jaeger_shows_the_tree_of_three_clients_over_grpc() -> Result<()> {
    read_back_through_jaeger("grpc", |jaeger| &jaeger.grpc_url)
}

/// An HTTP proxy that tunnels one connection to `target`. Returns its URL, and the request it got.
fn start_tunnel(target: &str) -> Result<(String, mpsc::Receiver<String>)> {
    let (listener, target) = (TcpListener::bind("127.0.0.1:0")?, target.to_owned());
    let (url, (tell, asked)) = (format!("http://{}", listener.local_addr()?), mpsc::channel());
    std::thread::spawn(move || {
        let (mut near, mut far) = (listener.accept()?.0, TcpStream::connect(target)?);
        let (mut from_near, mut request) = (BufReader::new(near.try_clone()?), String::new());
        while from_near.read_line(&mut request)? > 2 {}
        tell.send(request)?;
        near.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        let mut to_far = far.try_clone()?;
        std::thread::spawn(move || std::io::copy(&mut from_near, &mut to_far));
        anyhow::Ok(std::io::copy(&mut far, &mut near)?)
    });
    Ok((url, asked))
}

#[test]
fn both_transports_speak_mutual_tls_and_trust_no_stranger() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1,DNS:collector.test";
    for (name, options) in [("ca", ""), ("server", signed), ("client", signed)] {
        let arguments = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -keyout {name}.key -out {name}.pem {options}"
        );
        output(Command::new("openssl").args(arguments.split_whitespace()).current_dir(&dir))?;
    }
    let (minio, jaeger) = (Minio::start()?, Jaeger::start(Some(dir.path()))?);
    let at = dir.path().display();
    for (protocol, url) in [("http", &jaeger.http_url), ("grpc", &jaeger.grpc_url)] {
        let target = format!("--pid {} --protocol {protocol} --endpoint {url}", minio.pid());
        let untrusting = agent::command(&[], &format!("doctor {target}"))?.output()?;
        let report = String::from_utf8(untrusting.stdout)?;
        assert!(untrusting.status.code() == Some(1) && report.contains("--tls-ca"), "{report}");

        let target = format!(
            "{target} --tls-ca {at}/ca.pem --tls-cert {at}/client.pem --tls-key {at}/client.key"
        );
        assert!(
            output(&mut agent::command(&[], &format!("doctor {target}"))?)?
                .contains("accepts OTLP")
        );
        let _agent = Agent::start(&format!("proxy {target}"))?;
        minio.put(protocol, 1)?;
        jaeger.await_request("s3.PutObject", protocol)?;

        // Only the proxy knows this name.
        let (proxy, asked) = start_tunnel(url.trim_start_matches("https://"))?;
        let named = target.replace("https://127.0.0.1", "https://collector.test");
        let mut doctor = agent::command(&[], &format!("doctor {named}"))?;
        doctor.env("HTTPS_PROXY", &proxy).env("NO_PROXY", "other.test");
        assert!(output(&mut doctor)?.contains("accepts OTLP"));
        assert!(asked.recv()?.starts_with("CONNECT collector.test:"));
    }
    Ok(())
}

#[test]
fn only_what_the_specification_allows_is_retried_and_the_rest_is_counted() -> Result<()> {
    let minio = Minio::start()?;
    let (mut agent, collector) = Agent::proxy(minio.pid(), "--type s3 --header X-Token=abc")?;
    let refuse = |status, retry_after| Answer::Refuse { status, retry_after };
    let scripts = [
        ("retried", vec![refuse(429, Some(2)), refuse(503, None), Answer::Accept]),
        ("refused", vec![refuse(500, None)]),
        ("rejected", vec![Answer::Reject { spans: 1 }]),
        ("accepted", vec![Answer::Accept]),
    ];
    for (key, script) in scripts {
        collector.log().script = script.into();
        minio.put(key, 1)?;
        wait_for("the script to play", || Ok(collector.log().script.is_empty().then_some(())))?;
    }
    assert!(agent.stop()?.ends_with("2 spans delivered; lost: export_refused=2\n"));
    let posts = &collector.log().posts;
    let keys: Vec<_> = posts
        .iter()
        .flat_map(|post| decode(&post.body))
        .map(|span| span.get("aws.s3.key").to_owned())
        .collect();
    assert_eq!(keys, ["retried", "retried", "retried", "refused", "rejected", "accepted"]);
    assert!(posts[1].at - posts[0].at >= Duration::from_secs(2));
    assert!(
        posts
            .iter()
            .all(|post| post.path == "/v1/traces" && post.headers.contains("x-token: abc\n"))
    );
    Ok(())
}

#[test]
fn grpc_carries_headers_and_compression() -> Result<()> {
    let (minio, listener) = (Minio::start()?, TcpListener::bind("127.0.0.1:0")?);
    let target = format!(
        "--protocol grpc --endpoint http://{} --header X-Token=abc",
        listener.local_addr()?
    );
    let _agent = Agent::start(&format!("proxy --pid {} {target}", minio.pid()))?;
    minio.put("any", 1)?;
    let (mut stream, _) = listener.accept()?;
    stream.read_exact(&mut [0; 24])?;
    // HTTP/2 frames, up to the first of type HEADERS.
    let block = loop {
        let mut frame = [0; 9];
        stream.read_exact(&mut frame)?;
        let mut payload = vec![0; u32::from_be_bytes([0, frame[0], frame[1], frame[2]]) as usize];
        stream.read_exact(&mut payload)?;
        if frame[3] == 1 {
            break payload;
        }
    };
    let headers = loona_hpack::Decoder::new().decode(&block).unwrap();
    for (name, value) in [("x-token", "abc"), ("grpc-encoding", "gzip")] {
        assert!(headers.contains(&(name.into(), value.into())), "{name}");
    }
    Ok(())
}

#[test]
fn spans_wait_for_a_collector_that_is_down() -> Result<()> {
    let (minio, port) = (Minio::start()?, free_port()?);
    let mut agent = Agent::start(&format!(
        "proxy --pid {} --type s3 --endpoint http://127.0.0.1:{port}",
        minio.pid()
    ))?;
    minio.put("patient", 1)?;
    agent.0.wait_until("it noticed", |agent| agent.stderr().contains("cannot export"))?;
    let collector = Collector::start_on(port)?;
    collector.await_request("s3.PutObject", "patient")?;
    let log = agent.stop()?;
    assert!(log.contains("accepts spans again") && log.ends_with("lost: nothing\n"), "{log}");
    Ok(())
}

#[test]
fn a_web_interface_is_not_taken_for_a_collector() -> Result<()> {
    let console = format!("127.0.0.1:{}", free_port()?);
    let (minio, _website) = (Minio::start()?, Minio::start_with(&Options::with_console(&console))?);
    let (pid, endpoint) = (minio.pid(), format!("--endpoint http://{console}"));
    let post = || Ok(ureq::post(format!("http://{console}/v1/traces")).send("").ok());
    assert_eq!(wait_for("the Console", post)?.status(), 200);
    let recording = Recording::of(pid, "--type s3", || minio.put("recorded", 1))?;
    for command in
        [format!("doctor --pid {pid} {endpoint}"), format!("replay {recording} {endpoint}")]
    {
        let (code, output, log) = crate::errors::outcome(&[], &command)?;
        assert!(code == 1 && (output + &log).contains("a web page"), "{command}: {log}");
    }
    let mut agent = Agent::start(&format!("proxy --pid {pid} --type s3 {endpoint}"))?;
    let said = agent.stop_after(|| minio.put("lost", 1))?;
    assert!(said.ends_with("0 spans delivered; lost: export_failed=1\n"), "{said}");
    Ok(())
}
