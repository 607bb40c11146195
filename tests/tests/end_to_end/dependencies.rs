//! The name servers and other peers that a server waits for.

use std::{net::TcpListener, sync::atomic::Ordering::Relaxed, time::Duration};

use anyhow::Result;
use borehole_tests::{
    agent,
    faults::{
        name_server::{self, NameServer, State},
        redis::{PUSH_DELAY, with_redis},
    },
    process::{Running, Signal, isolate_network, wrapped},
    recording::Recording,
    spans::budget_share,
};

use crate::findings::{first_finding, slow_requests, under_load};

#[test]
fn a_slow_name_server_and_a_slow_database_are_told_apart() -> Result<()> {
    let (names, minio) = with_redis()?;
    let record = |lookup, push| {
        *names.state() = State { delay: Duration::from_millis(lookup), asked: Vec::new() };
        PUSH_DELAY.store(push, Relaxed);
        Recording::of(minio.pid(), "", || {
            under_load(&minio, || (0..6).try_for_each(|_| minio.put("told", 10)))
        })
    };
    assert_eq!(record(0, 0)?.analyze("")?["findings"], serde_json::json!([]));
    let recording = record(500, 0)?;
    assert_eq!(first_finding(&recording, "dns")?["subject"], name_server::ADDRESS);
    let spans = recording.spans()?;
    assert!(budget_share(slow_requests(&spans, 500), &["service"]) > 0.8);
    let lookups: Vec<_> = spans.named("network.Lookup").collect();
    let asked: Vec<_> = lookups.iter().map(|it| it.get("dns.question.name")).collect();
    assert_eq!(asked, names.state().asked);
    assert!(
        lookups
            .iter()
            .all(|it| it.milliseconds() >= 499 && spans.root(it).get("aws.s3.key") == "told")
    );

    let recording = record(0, 500)?;
    assert_eq!(first_finding(&recording, "dependency")?["subject"], "127.0.0.1:6379");
    let spans = recording.spans()?;
    let waits = spans.all.iter().filter(|it| it.name == "network.Wait" && it.milliseconds() >= 499);
    assert_eq!(waits.map(|it| &*spans.root(it).name).collect::<Vec<_>>(), ["s3.PutObject"; 6]);
    Ok(())
}

const CLIENT: &str = r#"
import signal, socket
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
print("ready", flush=True)
signal.sigwait([signal.SIGUSR1])
for host, port in [("missing.test.", 1), ("silent.test.", 1), ("there.test.", 1), ("10.1.1.1", 2), ("127.0.0.1", 3)]:
    try:
        socket.create_connection((host, port))
    except OSError:
        pass
print("done", flush=True)
signal.pause()
"#;

#[test]
fn the_c_librarys_lookups_and_connects_have_their_results() -> Result<()> {
    isolate_network()?;
    let (names, _open) = (NameServer::start()?, TcpListener::bind("127.0.0.1:3")?);
    let mut client = Running::start(wrapped(&names.wrapper(), "python3").args(["-c", CLIENT]))?;
    client.wait_until("it was ready", |it| it.stdout().contains("ready"))?;
    let spans = agent::capture(client.pid(), "--type network", || {
        client.signal(Signal::USR1)?;
        client.wait_until("it was done", |it| it.stdout().contains("done"))
    })?;
    let shown = [
        "dns.question.name",
        "server.address",
        "server.port",
        "borehole.dns.answers",
        "error.type",
    ];
    let mut lines: Vec<_> =
        spans.all.iter().map(|it| format!("{} {}", it.line(&shown), it.failed)).collect();
    lines.sort();
    assert_eq!(
        lines,
        [
            "network.Connect 10.1.1.1 2 ENETUNREACH true",
            "network.Connect 127.0.0.1 1 ECONNREFUSED true",
            "network.Connect 127.0.0.1 3 false",
            "network.Lookup missing.test 127.0.0.53 53 0 NXDOMAIN false",
            "network.Lookup missing.test 127.0.0.53 53 0 NXDOMAIN false",
            "network.Lookup silent.test 127.0.0.53 53 no_response true",
            "network.Lookup silent.test 127.0.0.53 53 no_response true",
            "network.Lookup there.test 127.0.0.53 53 0 false",
            "network.Lookup there.test 127.0.0.53 53 1 false",
        ]
    );
    Ok(())
}
