//! Attaches to a server and leaves it, over and over, while it serves TLS.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread::scope,
};

use anyhow::{Result, ensure};

use crate::{
    agent::Agent,
    hosts::tls::Http2Proxy,
    process::{Signal, output, wait_for},
    servers::minio::{Minio, Options},
};

const BYTES: usize = 300_000;
const REQUESTS_IN_A_ROUND: u64 = 20;

/// Every fourth agent is killed. Returns how many requests were made; each had the right answer.
pub fn run(options: Options, cycles: usize) -> Result<u64> {
    let minio = Minio::start_with(&Options { tls: true, ..options })?;
    minio.local_file("file", BYTES)?;
    let (is_over, requests) = (AtomicBool::new(false), AtomicU64::new(0));
    let proxy = Http2Proxy::start(&minio.address)?;
    let load = |(name, url): (&str, String)| {
        let keys = format!("{url}/photos/{name}-[1-{}]", REQUESTS_IN_A_ROUND / 2);
        while !is_over.load(Relaxed) {
            let flags = "--http1.1 --fail --parallel --parallel-max 4";
            output(&mut minio.curl(&format!("{flags} --upload-file file"), &keys))?;
            let read = output(&mut minio.curl(flags, &keys))?;
            ensure!(
                read == "x".repeat(BYTES * REQUESTS_IN_A_ROUND as usize / 2),
                "a download was altered"
            );
            requests.fetch_add(REQUESTS_IN_A_ROUND, Relaxed);
        }
        Ok(())
    };
    let cycle = |index: usize| {
        let (mut agent, collector) = Agent::proxy(minio.pid(), "")?;
        wait_for("a request over TLS", || {
            Ok((collector.has_seen("https") || is_over.load(Relaxed)).then_some(()))
        })?;
        match index % 4 {
            3 => agent.0.signal(Signal::KILL).and_then(|()| agent.0.wait()).map(drop),
            _ => agent.stop().map(drop),
        }
    };
    scope(|scope| {
        let (load, is_over) = (&load, &is_over);
        let clients = [("http1", minio.url()), ("http2", proxy.url.clone())]
            .map(|route| scope.spawn(move || (load(route), is_over.store(true, Relaxed)).0));
        let cycled = (0..cycles).take_while(|_| !is_over.load(Relaxed)).try_for_each(cycle);
        is_over.store(true, Relaxed);
        clients
            .into_iter()
            .try_for_each(|client| client.join().expect("a client does not panic"))
            .and(cycled)
    })?;
    // It has no supervisor, so an answer means that it never went down.
    minio.mc("ls local/photos")?;
    Ok(requests.into_inner())
}
