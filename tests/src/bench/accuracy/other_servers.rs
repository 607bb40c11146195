//! How right the traces of servers other than MinIO and Ozone are.

use anyhow::Result;

use super::{
    CLIENTS,
    tally::{Scorecard, Tally},
    transfers::{Strace, folded_into, keys_in, with_spans},
};
use crate::{
    backends::collector::Collector,
    fleet::Fleet,
    hosts::network::SWITCH,
    servers::other_servers::{Product, Server},
    spans::Spans,
};

pub fn measure(server: &Server, objects: usize) -> Result<(Scorecard, Spans)> {
    let load = || {
        let calls = "read,pread64,readv,preadv,write,pwrite64,writev,pwritev";
        let strace = Strace::attach(&server.pids(), calls)?;
        let log = server.s3.boto3("marked_load.py", &format!("run {objects} {CLIENTS} 1200000"))?;
        anyhow::Ok((log, strace.finish()?))
    };
    let address = if server.network.is_some() { SWITCH } else { "127.0.0.1" };
    let collector = Collector::start_at(address, 0)?;
    let endpoint = format!("--endpoint {}", collector.url);
    let ((log, transfers), said) = if let Some(network) = &server.network {
        let members: Vec<_> = network.nodes.iter().zip(server.pids()).collect();
        let fleet = Fleet::start(network, &members, &endpoint)?;
        (load()?, fleet.stop()?)
    } else {
        let mut agent = server.trace(&format!("proxy {endpoint}"))?;
        (load()?, agent.stop_after(|| Ok(()))?)
    };
    let spans = collector.spans();

    let least = match server.product {
        Product::SeaweedFsApart | Product::SeaweedFsOnNodes | Product::Versity => 0.99,
        Product::Garage | Product::Tokio(_) => 0.95,
        Product::SeaweedFs | Product::RadosGateway => 0.0,
    };
    let mut linked = Tally::new("reads and writes that hold an object's key", least, 0.001);
    for (transfer, span) in with_spans(&transfers, &spans) {
        let keys = keys_in(&transfer.data);
        // A page of LMDB's trees holds the keys of other objects too, and is rewritten for any of them.
        if !keys.is_empty() && !transfer.path.ends_with(".mdb") {
            let span = span.or_else(|| folded_into(transfer, &spans));
            let request = span.map(|span| spans.root(span));
            if !request.is_some_and(|it| keys.contains(&it.get("aws.s3.key"))) {
                let place = span.map(|span| spans.lineage(span));
                eprintln!("{} {} for {} is under {place:?}", transfer.name, transfer.path, keys[0]);
            }
            linked.count(
                request.filter(|it| it.is("S3")).map(|it| keys.contains(&it.get("aws.s3.key"))),
            );
        }
    }
    Ok((Scorecard(vec![Tally::of_requests(&log, &spans), linked], said), spans))
}
