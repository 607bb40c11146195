//! What has to hold for the small Go server, whichever release of Go built it.

use std::collections::BTreeSet;

use anyhow::Result;
use borehole_tests::{
    agent::{self, capture},
    process::output,
    servers::go_server::{self, GoServer},
    spans::{Span, Spans},
};

/// Each request in curl's log has its span, with its own file's sync and its own webhook below it.
pub fn assert_whole(spans: &Spans, log: &[String]) {
    let describe = |request: &Span| {
        let version = if request.get("network.protocol.version") == "2" { "2" } else { "1.1" };
        let [key, status, bytes] =
            ["aws.s3.key", "http.response.status_code", "http.request.body.size"]
                .map(|name| request.get(name));
        format!("{key} {status} {version} {bytes}")
    };
    let traced: BTreeSet<_> = spans.of_type("S3").map(describe).collect();
    assert_eq!(traced, log.iter().cloned().collect());
    for request in spans.of_type("S3") {
        let ends = spans.below(request).filter(|it| it.name == "os.fsync" || it.name == "http.GET");
        let describe = |span: &Span| {
            let file = span.get("file.path").rsplit('/').next().unwrap();
            format!("{} {file}{}", spans.lineage(span), span.get("http.response.status_code"))
        };
        let key = request.get("aws.s3.key");
        let expected = [
            format!("s3.PutObject > object.Store > storage.Flush > os.fsync blob-{key}"),
            "s3.PutObject > network.Notify > http.GET 204".into(),
        ];
        assert_eq!(ends.map(describe).collect::<Vec<_>>(), expected);
    }
}

pub fn is_traced_whole(release: &str) -> Result<()> {
    let server = GoServer::start(&[], &go_server::build(release)?)?;
    let (pid, profile) = (server.process.pid(), go_server::profile_flag());
    let report = output(&mut agent::command(&[], &format!("doctor --pid {pid} {profile}"))?)?;
    assert!(report.contains("crypto/tls") && !report.contains("cannot find"), "{report}");

    let mut log = Vec::new();
    let spans = capture(pid, &profile, || {
        log = [server.upload("1.1", "old-[1-8]")?, server.upload("2", "new-[1-8]")?].concat();
        Ok(())
    })?;
    assert_eq!(log.iter().filter(|line| line.ends_with(" 200 2 50000")).count(), 8, "{log:?}");
    assert_whole(&spans, &log);
    Ok(())
}
