//! The exporter against a collector whose every answer the test decides.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::Arc,
    time::{Duration, Instant},
};

use borehole_model::loss::Losses;

use super::{Destination, OtlpEndpoint, Protocol, Tls, *};
use crate::encode::Encoded;

fn link(listener: &TcpListener, protocol: Protocol, timeout: Duration) -> OtlpEndpoint {
    let endpoint = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
    let (headers, tls, resource) = (Vec::new(), Tls::default(), Vec::new());
    OtlpEndpoint::new(Destination {
        endpoint,
        protocol,
        headers,
        tls,
        gzip: false,
        timeout,
        resource,
    })
    .unwrap()
}

fn http_link(listener: &TcpListener, timeout_minutes: u64) -> OtlpEndpoint {
    link(listener, Protocol::Http, Duration::from_secs(60 * timeout_minutes))
}

fn full_batches(count: usize) -> Vec<Encoded> {
    (0..count).map(|_| Encoded { body: Default::default(), spans: 4096 }).collect()
}

/// Returns the next connection once its request has been read.
fn next_request(listener: &TcpListener) -> TcpStream {
    let mut stream = BufReader::new(listener.accept().unwrap().0);
    stream.by_ref().lines().find(|line| line.as_ref().unwrap().is_empty());
    stream.into_inner()
}

fn answer(mut request: TcpStream, head: &str) {
    write!(request, "HTTP/1.1 {head}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n").unwrap();
}

#[test]
fn a_collector_that_has_answered_gets_eight_requests_at_once() {
    let (listener, losses) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Losses>::default());
    let link = http_link(&listener, 60);
    let (sender, _updater) = forward(link, losses.clone()).unwrap();
    sender.send(full_batches(9));
    answer(next_request(&listener), "200 OK");
    let open: Vec<_> = (0..8).map(|_| next_request(&listener)).collect();
    open.into_iter().for_each(|request| answer(request, "200 OK"));
    assert_eq!(sender.finish(Instant::now() + Duration::from_secs(60)), 9 * 4096);
    assert_eq!(losses.summary(), "");
}

#[test]
fn only_a_new_endpoint_ends_a_pause_that_the_collector_asked_for() {
    let [busy, other] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let (sender, updater) = forward(http_link(&busy, 60), Arc::default()).unwrap();
    sender.send(full_batches(1));
    answer(next_request(&busy), "429 Busy\r\nRetry-After: 200");
    for minutes in 1..=5 {
        updater.to(&http_link(&busy, minutes));
        std::thread::sleep(Duration::from_millis(100));
    }
    updater.to(&http_link(&other, 60));
    answer(next_request(&other), "200 OK");
    assert_eq!(sender.finish(Instant::now() + Duration::from_secs(60)), 4096);
    busy.set_nonblocking(true).unwrap();
    assert!(busy.accept().is_err(), "it was sent a request during its pause");
}

#[test]
fn a_grpc_connection_that_has_gone_silent_is_dialled_anew() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let link = link(&listener, Protocol::Grpc, Duration::from_millis(200));
    let (sender, _updater) = forward(link, Arc::default()).unwrap();
    sender.send(full_batches(1));
    let mut connections = [(); 2].map(|()| listener.accept().unwrap().0);
    let mut preface = [0; 14];
    connections[1].read_exact(&mut preface).unwrap();
    assert_eq!(&preface, b"PRI * HTTP/2.0");
}
