//! Clients that are many, large, or not clients at all.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpStream},
    thread::{scope, sleep},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, getrlimit, setrlimit};
use sha2::{Digest, Sha256};

use super::{
    load::{Load, expect_success},
    trial::{Account, Gap, Trial, number_of},
};
use crate::{servers::minio::Options, spans::Span};

fn ask(load: &Load, headers: &str) -> Result<TcpStream> {
    load.numbered(|number| {
        let mut stream = load.open("HEAD /photos", headers, number)?;
        expect_success(&mut stream).map(|()| stream)
    })
}

pub fn idle_connections() -> Result<Account> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit)?;
    let trial = Trial::start()?;
    trial.load.during(|| {
        let idle = (0..10_000).map(|_| ask(&trial.load, "")).collect::<Result<Vec<_>>>()?;
        sleep(Duration::from_secs(10));
        for stream in idle {
            stream.set_nonblocking(true)?;
            ensure!(stream.peek(&mut [0]).is_err(), "an idle connection was closed");
        }
        Ok(())
    })?;
    trial.reckon(Gap::None)
}

pub fn short_connections() -> Result<Account> {
    let trial = Trial::start_with(&Options { in_memory: true, ..Options::default() }, &[], 0.01)?
        .listening()?;
    let load = &*trial.load;
    let connect =
        |_| Ok(ask(load, "Connection: close\r\n")?.read_to_end(&mut Vec::new()).map(drop)?);
    load.during(|| {
        scope(|scope| {
            let clients = [(); 2].map(|()| scope.spawn(move || (0..50_000).try_for_each(connect)));
            clients.into_iter().try_for_each(|client| client.join().expect("no client panics"))
        })
    })?;
    trial.reckon(Gap::None)
}

pub fn large_object() -> Result<Account> {
    const MEBIBYTES: u64 = 5 << 10;
    let trial = Trial::start_with(&Options::default(), &[], 1.0)?.listening()?;
    let (load, size) = (&trial.load, (MEBIBYTES << 20).to_string());
    let piece = |index: u64| index.to_le_bytes().repeat(1 << 17);
    load.during(|| {
        load.numbered(|number| {
            let mut stream =
                load.open("PUT /photos/large", &format!("Content-Length: {size}\r\n"), number)?;
            (0..MEBIBYTES).try_for_each(|index| stream.write_all(&piece(index)))?;
            expect_success(&mut stream)
        })?;
        load.numbered(|number| {
            let (mut stream, mut read) = (load.open("GET /photos/large", "", number)?, piece(0));
            expect_success(&mut stream)?;
            for index in 0..MEBIBYTES {
                stream.read_exact(&mut read)?;
                ensure!(read == piece(index), "the download was altered");
            }
            Ok(())
        })
    })?;
    let account = trial.reckon(Gap::None)?;
    for (name, attribute) in
        [("s3.PutObject", "http.request.body.size"), ("s3.GetObject", "http.response.body.size")]
    {
        let span = account.spans.request(name, "large").context("it has no span")?;
        ensure!(
            [span.get(attribute), span.get("borehole.incomplete")] == [&size, ""],
            "{}",
            span.line(&[attribute, "borehole.incomplete"])
        );
    }
    Ok(account)
}

pub fn not_http() -> Result<Account> {
    let starts: [&[u8]; 7] = [
        b"",
        b"\x16\x03\x01\x02\x00",
        b"SSH-2.0-a\r\n",
        b"*1\r\n$4\r\nPING\r\n",
        b"hrpc\x09\0\0",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"GET ",
    ];
    let (trial, mut like_requests) = (Trial::start()?, std::collections::HashSet::new());
    trial.load.during(|| {
        for index in 0..3500_usize {
            let noise = Sha256::digest(index.to_le_bytes()).repeat(1 << (index % 13));
            let mut stream = TcpStream::connect(&trial.load.address)?;
            if starts[index % starts.len()] == b"GET " {
                like_requests.insert(stream.local_addr()?.port().to_string());
            }
            // The server may hang up at any point.
            let _ = stream.write_all(&[starts[index % starts.len()], &noise].concat());
            let _ =
                stream.shutdown(Shutdown::Write).and_then(|()| stream.read_to_end(&mut Vec::new()));
        }
        Ok(())
    })?;
    let account = trial.reckon(Gap::None)?;
    // What starts as a request, and is refused as one, has a span that says that it could not be read.
    let is_marked = |span: &Span| {
        let fields = ["client.port", "http.response.status_code", "borehole.incomplete"];
        let [port, status, mark] = fields.map(|name| span.get(name));
        like_requests.contains(port)
            && span.name == "s3.Unknown"
            && status == "400"
            && mark.starts_with("head_")
    };
    let made_up =
        account.spans.all.iter().find(|span| number_of(span).is_none() && !is_marked(span));
    ensure!(made_up.is_none(), "noise became {:?}", made_up.map(|it| (&it.name, &it.attributes)));
    Ok(account)
}
