//! TLS and HTTP/2, in Go and in OpenSSL.

use std::{collections::BTreeSet, fs, net::TcpStream, process::Command};

use anyhow::Result;
use borehole_tests::{
    agent::{Agent, capture},
    backends::collector::Collector,
    bench::{
        accuracy::{self, Transport},
        cycles,
    },
    hosts::{
        pid_namespace::PidNamespace,
        tls::{Http2Proxy, certify},
    },
    process::{Running, Signal, free_port, output, wait_for},
    servers::minio::{Minio, Options},
    service::Service,
    spans::{Span, Spans},
    tools, workspace,
};

use crate::errors::outcome;

const FACTS: [&str; 5] = [
    "aws.s3.key",
    "http.response.status_code",
    "error.type",
    "http.request.body.size",
    "client.address",
];

fn secure() -> Options {
    Options { tls: true, ..Options::default() }
}

/// Each request, with the names of the calls that wrote or read its data.
fn outline(spans: &Spans) -> Vec<String> {
    let line = |request: &Span| {
        let calls = spans
            .below(request)
            .filter(|call| call.get("file.path").ends_with("part.1") && call.name != "os.close");
        format!(
            "{} {:?}",
            request.line(&FACTS),
            calls.map(|call| spans.lineage(call)).collect::<BTreeSet<_>>()
        )
    };
    spans.of_type("S3").map(line).collect()
}

#[test]
fn tls_gives_the_same_spans_as_plain_text_in_both_versions_and_releases() -> Result<()> {
    let traffic = |minio: &Minio, version: &str| {
        let proxy = (version == "2").then(|| Http2Proxy::start(&minio.address)).transpose()?;
        let url = proxy.as_ref().map_or(minio.url(), |proxy| proxy.url.clone());
        minio.local_file("file", 3_000_000)?;
        let mut ports = Vec::new();
        let spans = capture(minio.pid(), "", || {
            for (flags, key) in [("--upload-file file", "cat"), ("", "cat"), ("", "missing")] {
                let flags =
                    format!("--http1.1 {flags} --output /dev/null --write-out %{{local_port}}");
                let own = output(&mut minio.curl(&flags, &format!("{url}/photos/{key}")))?;
                ports.push(proxy.as_ref().map_or(Ok(own), Http2Proxy::port_to_server)?);
            }
            Ok(())
        })?;
        assert_eq!(
            spans.of_type("S3").map(|span| span.get("client.port")).collect::<Vec<_>>(),
            ports
        );
        assert_eq!(
            spans.request("s3.GetObject", "cat").unwrap().get("http.response.body.size"),
            "3000000"
        );
        anyhow::Ok(spans)
    };
    for program in tools::both_minio_releases()? {
        let options = |tls| Options { tls, program: Some(program.clone()), ..Options::default() };
        let plain = outline(&traffic(&Minio::start_with(&options(false))?, "")?);
        assert!(
            plain[0].contains("storage.CreateFile > os.fdatasync")
                && plain[2].contains("NoSuchKey")
        );
        for version in ["", "2"] {
            let spans = traffic(&Minio::start_with(&options(true))?, version)?;
            assert_eq!(outline(&spans), plain, "version {version:?} of {program:?}");
            assert!(
                spans
                    .of_type("S3")
                    .all(|span| [span.get("url.scheme"), span.get("network.protocol.version")]
                        == ["https", version])
            );
        }
    }
    Ok(())
}

#[test]
fn concurrent_streams_each_get_their_own_work() -> Result<()> {
    let score = accuracy::measure(300, false, Transport::Http2)?;
    assert!(score.shortfalls().is_empty() && score.right > 5000, "{score}");
    Ok(())
}

#[test]
fn connections_that_were_open_before_give_whole_or_honestly_incomplete_spans() -> Result<()> {
    let minio = Minio::start_with(&secure())?;
    let proxy = Http2Proxy::start(&minio.address)?;
    let url = |key: &str| format!("{}/photos/{key}", proxy.url);
    let put = |key: &str| ureq::put(url(key)).send(vec![b'x'; 500_000]).map(drop);
    let copy = |key: &str| {
        ureq::put(url(key)).header("x-amz-copy-source", "/photos/early").send("").map(drop)
    };
    put("early").and(copy("early-copy"))?;
    // This one is idle in its read when the agent starts.
    minio.local_file("file", 10)?;
    let mut idle = Running::start(&mut minio.curl(
        "--http1.1 --rate 12/m --upload-file file",
        &format!("{}/photos/idle-[1-2]", minio.url()),
    ))?;
    wait_for("its first request", || {
        Ok(minio.drives.join("d1/photos/idle-1").exists().then_some(()))
    })?;
    idle.pause()?;

    let spans = capture(minio.pid(), "", || {
        put("late").and(copy("late-copy"))?;
        ureq::get(url("late")).call()?.body_mut().read_to_vec()?;
        idle.signal(Signal::CONT)?;
        idle.wait().map(drop)
    })?;
    assert_eq!(spans.request("s3.PutObject", "idle-2").unwrap().get("borehole.incomplete"), "");
    let streams: Vec<_> =
        spans.of_type("S3").filter(|span| span.get("network.protocol.version") == "2").collect();
    assert_eq!(streams.len(), 3, "{streams:#?}");
    for (span, truth) in streams.into_iter().zip([
        ["s3.PutObject", "late"],
        ["s3.CopyObject", "late-copy"],
        ["s3.GetObject", "late"],
    ]) {
        assert!(
            [truth[0], "s3.Unknown"].contains(&&*span.name)
                && [truth[1], ""].contains(&span.get("aws.s3.key")),
            "{span:?}"
        );
        assert_eq!(span.get("borehole.incomplete"), "header_table_unknown");
        assert!(
            spans
                .below(span)
                .any(|call| call.get("file.path").contains(&format!("/{}/", truth[1])))
        );
    }
    Ok(())
}

#[test]
fn nginx_is_read_through_openssl_in_both_versions() -> Result<()> {
    let (dir, port) = (tempfile::tempdir()?, free_port()?);
    certify(dir.path())?;
    fs::create_dir(dir.path().join("photos"))?;
    (1..=4).try_for_each(|index| {
        fs::write(dir.path().join(format!("photos/{index}")), vec![b'x'; index * 1_000_000])
    })?;
    let settings = format!(
        "daemon off; master_process off; pid pid; events {{}} http {{ access_log access.log; server {{ root .;
         listen 127.0.0.1:{port} ssl http2; ssl_certificate public.crt; ssl_certificate_key private.key; }} }}"
    );
    fs::write(dir.path().join("nginx.conf"), settings)?;
    let mut nginx = Running::start(
        Command::new("nginx").args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(dir.path()),
    )?;
    nginx.wait_until("nginx was ready", |_| TcpStream::connect(("127.0.0.1", port)).is_ok())?;
    let spans = capture(nginx.pid(), "", || {
        ["--http1.1", "--http2"].iter().try_for_each(|version| {
            let url = format!("https://127.0.0.1:{port}/photos/[1-5]");
            output(Command::new("curl").args([
                version,
                "--silent",
                "--insecure",
                "--parallel",
                &url,
            ]))
            .map(drop)
        })
    })?;

    let describe = |span: &Span| {
        let version = Some(span.get("network.protocol.version"))
            .filter(|it| *it == "2")
            .map_or("1.1", |_| "2.0");
        let [client, key, status, size] = [
            "client.address",
            "aws.s3.key",
            "http.response.status_code",
            "http.response.body.size",
        ]
        .map(|name| span.get(name));
        assert_eq!([&*span.name, span.get("borehole.incomplete")], ["s3.GetObject", ""]);
        format!("{client} /photos/{key} HTTP/{version}\" {status} {size}")
    };
    let logged =
        |line: &str| [0, 6, 7, 8, 9].map(|index| line.split(' ').nth(index).unwrap()).join(" ");
    let log: BTreeSet<_> =
        fs::read_to_string(dir.path().join("access.log"))?.lines().map(logged).collect();
    assert_eq!(
        (spans.of_type("S3").map(describe).collect::<BTreeSet<_>>(), 10),
        (log.clone(), log.len())
    );
    Ok(())
}

#[test]
fn openssl_is_found_when_it_is_loaded_later_and_its_absence_is_reported() -> Result<()> {
    let (dir, port, collector) = (tempfile::tempdir()?, free_port()?, Collector::start()?);
    certify(dir.path())?;
    fs::create_dir(dir.path().join("photos"))?;
    fs::write(dir.path().join("photos/cat"), "meow")?;
    let mut command = Command::new(tools::python()?);
    command.arg("-S").arg(workspace().join("tests/clients/tls_server.py")).args([
        &port.to_string(),
        "public.crt",
        "private.key",
    ]);
    let mut server = Running::start(command.current_dir(&dir))?;
    server.wait_until("it waited", |server| server.stdout().contains("waiting"))?;
    let mut service = Service::start(
        tempfile::tempdir()?,
        &format!("--pid {} --endpoint {}", server.pid(), collector.url),
        &[],
    )?;
    service.agent.await_tracing(1)?;
    assert!(service.ask("status")?.contains("TLS cannot be read: "));
    let (code, report, _) = outcome(&[], &format!("doctor --pid {}", server.pid()))?;
    assert!(report.contains("TLS cannot be read") && code == 0, "{report}");

    server.signal(Signal::USR1)?;
    server.wait_until("it was ready", |server| server.stdout().contains("ready"))?;
    wait_for(
        "OpenSSL",
        || Ok((service.status()?["servers"][0]["tls"] == "OpenSSL").then_some(())),
    )?;
    assert_eq!(
        output(Command::new("curl").args([
            "--silent",
            "--insecure",
            &format!("https://127.0.0.1:{port}/photos/cat")
        ]))?,
        "meow"
    );
    let spans = collector.await_request("s3.GetObject", "cat")?;
    let request = spans.request("s3.GetObject", "cat").unwrap();
    assert_eq!(request.get("http.response.body.size"), "4");
    assert!(
        spans
            .below(request)
            .any(|call| call.name == "os.read" && call.get("file.path").ends_with("photos/cat"))
    );
    Ok(())
}

#[test]
fn a_server_that_is_replaced_by_the_other_release_is_picked_up_again() -> Result<()> {
    let (namespace, collector, dir) =
        (PidNamespace::new()?, Collector::start()?, tempfile::tempdir()?);
    let mut agent: Agent = namespace.run("", &collector)?;
    let program = dir.path().join("minio");
    for (index, release) in
        [tools::minio()?, tools::newest_minio()?, tools::minio()?].into_iter().enumerate()
    {
        // The file is busy until the last thread of the killed server has gone.
        borehole_tests::process::wait_for("the program to be free", || {
            Ok(fs::copy(&release, &program).ok())
        })?;
        let minio = Minio::start_with(&Options {
            wrapper: namespace.enter.clone(),
            program: Some(program.clone()),
            ..secure()
        })?;
        agent.await_tracing(index + 1)?;
        minio.local_file("file", 500_000)?;
        minio.mc(&format!("cp file local/photos/{index}"))?;
        let spans = collector.await_request("s3.PutObject", &index.to_string())?;
        assert!(
            spans
                .below(spans.request("s3.PutObject", &index.to_string()).unwrap())
                .any(|span| span.name == "storage.CreateFile")
        );
    }
    Ok(())
}

#[test]
fn agents_that_come_go_and_are_killed_cost_the_server_no_request() -> Result<()> {
    assert!(cycles::run(Options::default(), 8)? > 0);
    Ok(())
}
