//! How right Ozone's traces are, by its audit log, its counters, its block files and strace.

use std::{
    collections::HashMap, fs::File, io::Read, iter::repeat_n, path::Path, process::Command,
    thread::sleep, time::Duration,
};

use anyhow::Result;

use super::{
    tally::{Scorecard, Tally},
    transfers::{Strace, Transfer, keys_in, with_spans},
};
use crate::{
    backends::collector::Collector,
    process::{output, wait_for},
    servers::ozone::{Ozone, Role},
    spans::{Span, Spans},
};

pub const WRITERS: usize = 8;
pub(super) const AUDITED: [(&str, &str); 2] =
    [("op=ALLOCATE_KEY ", "om.CreateKey"), ("op=COMMIT_KEY ", "om.CommitKey")];
const COUNTED: [&str; 3] = ["WriteChunk", "PutBlock", "ReadChunk"];

/// Each datanode's counters, once the followers have caught up.
fn settled_counters(ozone: &Ozone) -> Result<Vec<[u64; 3]>> {
    let mut last = Vec::new();
    wait_for("the datanodes to agree", || {
        sleep(Duration::from_millis(1500));
        let all = (1..=ozone.layout.datanodes).map(|number| ozone.counters(number, COUNTED));
        let all = all.collect::<Result<Vec<_>>>()?;
        let is_steady = std::mem::replace(&mut last, all.clone()) == all;
        Ok((is_steady && all.iter().all(|own| own[..2] == all[0][..2])).then_some(all))
    })
}

/// The agent starts after the cluster has opened its connections. Every datanode holds every key.
pub fn measure(ozone: &Ozone, objects: usize, with_strace: bool) -> Result<(Scorecard, Spans)> {
    let (before, audited_before) =
        (settled_counters(ozone)?, ozone.audit_log(Role::Manager(1))?.len());
    let collector = Collector::start()?;
    let mut agent = ozone.trace(&format!("proxy --endpoint {}", collector.url))?;
    let datanodes: Vec<_> =
        (1..=ozone.layout.datanodes).map(|it| ozone.pid(Role::Datanode(it))).collect();
    let writers = [&datanodes[..], &[ozone.pid(Role::Manager(1))]].concat();
    let strace = with_strace.then(|| Strace::attach(&writers, "lseek,write")).transpose()?;
    let log = ozone.s3.boto3("marked_load.py", &format!("run {objects} {WRITERS}"))?;
    let after = settled_counters(ozone)?;
    let transfers = strace.map(Strace::finish).transpose()?;
    let (said, spans) = (agent.stop()?, collector.spans());

    const STATUS: &str = "rpc.response.status_code";
    let served = || spans.of_type("RPC").filter(|span| span.served);
    let audit_log = ozone.audit_log(Role::Manager(1))?;
    let audited = audit_log[audited_before..].lines().filter_map(|line| {
        let (_, name) = AUDITED.iter().find(|(op, _)| line.contains(op))?;
        Some(format!("{name} {} OK", keys_in(line).first()?))
    });
    let of_keys = served().filter(|span| AUDITED.iter().any(|(_, name)| span.name == *name));
    let counted = (0..datanodes.len())
        .flat_map(|node| (0..COUNTED.len()).map(move |it| (node, it)))
        .flat_map(|(node, it)| {
            repeat_n(
                format!("datanode.{} {} SUCCESS", COUNTED[it], datanodes[node]),
                (after[node][it] - before[node][it]) as usize,
            )
        });
    // A follower that cannot take an entry yet does not run it, and is sent it again.
    let of_blocks = served()
        .filter(|span| span.get(STATUS) != "INCONSISTENCY")
        .filter(|span| COUNTED.iter().any(|name| span.name.ends_with(name)));
    let mut tallies = vec![
        Tally::of_requests(&log, &spans),
        Tally::compare(
            "CreateKey and CommitKey in the audit log",
            audited,
            of_keys.map(|it| it.line(&["aws.s3.key", STATUS])),
        ),
        Tally::compare(
            "WriteChunk, PutBlock and ReadChunk in counters",
            counted,
            of_blocks.map(|it| it.line(&["process.pid", STATUS])),
        ),
        outgoing_calls(&spans, &block_owners(&ozone.home(Role::Datanode(1)))?),
    ];
    tallies.extend(transfers.iter().flat_map(|transfers| writes(transfers, &spans)));
    Ok((Scorecard(tallies, said), spans))
}

/// Whether the gateway's calls are under the request for their key, which a block's file tells.
fn outgoing_calls(spans: &Spans, stored: &HashMap<String, String>) -> Tally {
    let owners: HashMap<_, _> =
        stored.iter().filter_map(|(path, key)| Some((block_at(path)?, key))).collect();
    let mut tally = Tally::new("the gateway's calls about a key or a block", 0.95, 0.005);
    for call in spans.of_type("RPC").filter(|span| span.get("service.name") == "S3gateway") {
        let own = Some(call.get("aws.s3.key")).filter(|key| !key.is_empty());
        if let Some(key) = own.or(owners.get(call.get("ozone.block.id")).map(|key| key.as_str())) {
            tally.count(
                spans.parent(call).map(|request| key.starts_with(request.get("aws.s3.key"))),
            );
        }
    }
    tally
}

/// The key whose marks are in each block file below a directory.
pub fn block_owners(dir: &Path) -> Result<HashMap<String, String>> {
    let files = output(Command::new("find").arg(dir).args(["-name", "*.block"]))?;
    let owner = |path: &str| {
        let mut start = [0; 512];
        File::open(path).and_then(|mut file| file.read_exact(&mut start)).ok()?;
        Some((path.into(), keys_in(&String::from_utf8_lossy(&start)).first()?.to_string()))
    };
    Ok(files.lines().filter_map(owner).collect())
}

pub(super) fn block_at(path: &str) -> Option<&str> {
    path.rsplit('/').next()?.strip_suffix(".block")
}

pub(super) fn writes(transfers: &[Transfer], spans: &Spans) -> [Tally; 3] {
    let mut chunks = Tally::new("writes to block files", 0.95, 0.005);
    let mut logs = Tally::new("writes of a key or a chunk to Ratis's logs", 0.95, 0.005);
    let mut rows = Tally::new("writes of a key or a block to RocksDB's logs", 0.9, 0.005);
    for (write, span) in with_spans(transfers, spans) {
        let parent = span.and_then(|span| spans.parent(span));
        if let Some(block) = block_at(&write.path) {
            let expected =
                format!("datanode.WriteChunk {block} {}", write.offset.unwrap_or(u64::MAX));
            chunks.count(
                parent.map(|it| it.line(&["ozone.block.id", "ozone.chunk.offset"]) == expected),
            );
            continue;
        }
        let tally = match write.path.rsplit_once('/') {
            Some((_, name)) if name.starts_with("log_inprogress") => &mut logs,
            Some((dir, name)) if dir.ends_with(".db") && name.ends_with(".log") => &mut rows,
            _ => continue,
        };
        let linked =
            span.into_iter().flat_map(|span| &span.links).filter_map(|link| spans.linked(link));
        let owners: Vec<&Span> = parent.into_iter().chain(linked).collect();
        let is_named = |call: &&Span| {
            let name = if call.name.starts_with("om.") { "aws.s3.key" } else { "ozone.block.id" };
            write.data.contains(call.get(name))
        };
        if write.data.contains("_chunk_") || !keys_in(&write.data).is_empty() {
            tally.count((!owners.is_empty()).then(|| owners.iter().all(is_named)));
        }
    }
    [chunks, logs, rows]
}
