//! Whether a cluster's requests come out as whole traces, by the client's log and the nodes' drives.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;

use super::{
    CLIENTS,
    keys::Keys,
    ozone::block_owners,
    tally::{Scorecard, Tally},
};
use crate::{
    backends::jaeger::Jaeger,
    fleet::Fleet,
    hosts::network::{Network, Node, SWITCH},
    servers::{
        minio::Logged,
        minio_cluster::MinioCluster,
        ozone::{Ozone, Role},
    },
    spans::{Span, Spans},
};

const HOST: &str = "host.name";
const KEY: &str = "aws.s3.key";
/// Jaeger keeps microseconds, and each node reads the clock for itself.
const CLOCK_ERROR: u64 = 200_000;

/// Runs `load` under an agent on each node, and reads the traces back from a new Jaeger.
fn traced(
    network: &Network,
    members: &[(&Node, u32)],
    (service, rate): (&str, f64),
    load: impl FnOnce() -> Result<Vec<Logged>>,
) -> Result<(Vec<Logged>, Spans, String)> {
    let jaeger = Jaeger::start_at(SWITCH, None)?;
    let fleet = Fleet::start(
        network,
        members,
        &format!("--endpoint {} --sample-rate {rate}", jaeger.http_url),
    )?;
    let log = load()?;
    let said = fleet.stop()?;
    let [puts, gets] =
        ["s3.PutObject", "s3.GetObject"].map(|name| jaeger.traces_with(service, name));
    Ok((log, Spans::new([puts?.all, gets?.all].concat()), said))
}

/// The spans below each request. At rate 1 every one in the log counts, and otherwise those that came.
fn requests<'a>(
    log: &[Logged],
    spans: &'a Spans,
    operation: &str,
    rate: f64,
) -> Vec<(String, Vec<&'a Span>)> {
    let mut by_request = HashMap::<_, Vec<_>>::new();
    for span in &spans.all {
        by_request.entry(spans.root(span).line(&[KEY])).or_default().push(span);
    }
    let of_request = |logged: &Logged| {
        let below = by_request.remove(&format!("s3.{operation} {}", logged.key));
        Some((logged.key.clone(), below.or((rate == 1.0).then(Vec::new))?))
    };
    log.iter().filter(|it| it.operation == operation).filter_map(of_request).collect()
}

/// Whether each call has its one callee's span, which began while the call was open.
fn calls(spans: &Spans, least: f64) -> Tally {
    let mut callees = HashMap::<_, Vec<_>>::new();
    spans
        .all
        .iter()
        .filter(|it| it.served)
        .for_each(|it| callees.entry(&it.parent).or_default().push(it));
    let mut tally = Tally::new("calls with their callee's span", least, 0.001);
    // A call that was given up on may never have arrived.
    let was_answered =
        |it: &&Span| !["context_canceled", "no_response"].contains(&it.get("error.type"));
    for call in spans.all.iter().filter(|it| it.is_call()).filter(was_answered) {
        let is_its_own = |callee: &Span| {
            let is_alike = callee.name == call.name
                || call.name == "ratis.AppendEntries"
                || call.name == "internal.Call";
            is_alike
                && ["rpc.method", "ozone.block.id", KEY]
                    .iter()
                    .all(|name| callee.get(name) == call.get(name))
                && (call.start - CLOCK_ERROR..call.end + CLOCK_ERROR).contains(&callee.start)
        };
        tally.count(callees.get(&call.id).map(|all| matches!(all[..], [one] if is_its_own(one))));
    }
    tally
}

/// Whether the file calls on other nodes than their request's are about that request's key.
fn remote_files<'a>(spans: &'a Spans, key_of: impl Fn(&Span) -> Option<&'a str>) -> Tally {
    let mut tally = Tally::new("remote file calls under their key's request", 0.0, 0.001);
    for (span, root) in spans.of_type("OS").map(|span| (span, spans.root(span))) {
        if let Some(key) = key_of(span).filter(|_| span.get(HOST) != root.get(HOST)) {
            tally.count(Some(key == root.get(KEY)));
        }
    }
    tally
}

fn hosts<'a>(spans: &[&'a Span], picks: impl Fn(&Span) -> bool) -> BTreeSet<&'a str> {
    spans.iter().filter(|span| picks(span)).map(|span| span.get(HOST)).collect()
}

pub fn of_minio(cluster: &MinioCluster, objects: usize, rate: f64) -> Result<(Scorecard, Spans)> {
    let load = || cluster.load(objects, CLIENTS);
    let (log, spans, said) = traced(&cluster.network, &cluster.members(), ("minio", rate), load)?;
    let (mut keys, paths) = (Keys::new(&log), ["file.path", "borehole.destination_path"]);
    spans.of_type("OS").for_each(|span| keys.learn_rename(span.get(paths[0]), span.get(paths[1])));
    let mut puts = Tally::new("PUTs with every node that has the key", 0.99, 0.0);
    for (key, below) in requests(&log, &spans, "PutObject", rate) {
        let stores = |span: &Span| span.get(paths[1]).ends_with(&format!("/{key}/xl.meta"));
        let holders = cluster.holders(&key);
        puts.count(hosts(&below, stores).into_iter().eq(holders).then_some(true));
    }
    let files = remote_files(&spans, |span| keys.object_in(paths.map(|name| span.get(name))));
    let tallies = vec![puts, calls(&spans, 0.99), files];
    Ok((Scorecard(tallies, said), spans))
}

pub fn of_ozone(
    ozone: &Ozone,
    first: usize,
    objects: usize,
    rate: f64,
) -> Result<(Scorecard, Spans)> {
    let arguments = format!("{first} {objects} {CLIENTS} {}", ozone.s3.endpoint);
    let load = || {
        let log = ozone.s3.boto3("spread_load.py", &arguments)?;
        // A follower stores a block once it hears that the others have it.
        std::thread::sleep(std::time::Duration::from_secs(3));
        Ok(log)
    };
    let (network, members) = ozone.members()?;
    let (log, spans, said) = traced(network, &members, ("S3gateway", rate), load)?;
    let stored =
        (1..=ozone.layout.datanodes).map(|it| block_owners(&ozone.home(Role::Datanode(it))));
    let stored = stored.collect::<Result<Vec<_>>>()?;
    let key_of = |span: &Span| stored.iter().find_map(|it| it.get(span.get("file.path")));
    let mut puts = Tally::new("key writes with every node that took part", 0.95, 0.0);
    for (key, below) in requests(&log, &spans, "PutObject", rate) {
        let holders =
            (1..).zip(&stored).filter(|(_, blocks)| blocks.values().any(|own| *own == key));
        let holders: Vec<_> = holders.map(|(number, _)| format!("datanode{number}")).collect();
        let writers = hosts(&below, |span| span.name == "os.write" && key_of(span) == Some(&key));
        let is_served = |name: &&str| below.iter().any(|span| span.served && span.name == *name);
        let has_managers =
            ["om.CreateKey", "scm.AllocateScmBlock", "om.CommitKey"].iter().all(is_served);
        puts.count((has_managers && writers.into_iter().eq(&holders)).then_some(true));
    }
    let files = remote_files(&spans, |span| key_of(span).map(String::as_str));
    let tallies = vec![puts, calls(&spans, 0.95), files];
    Ok((Scorecard(tallies, said), spans))
}
