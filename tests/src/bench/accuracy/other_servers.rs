//! How right the traces of SeaweedFS, Garage and Ceph's gateway are.

use anyhow::Result;

use super::{
    CLIENTS,
    tally::{Scorecard, Tally},
    transfers::{Strace, keys_in, with_spans},
};
use crate::{agent::Agent, servers::other_servers::Server, spans::Spans};

pub fn measure(server: &Server, objects: usize) -> Result<(Scorecard, Spans)> {
    let (mut agent, collector) = Agent::proxy(server.pid(), "")?;
    let strace =
        Strace::attach(&[server.pid()], "read,pread64,readv,preadv,write,pwrite64,writev,pwritev")?;
    let log = server.s3.boto3("marked_load.py", &format!("run {objects} {CLIENTS} 1200000"))?;
    let transfers = strace.finish()?;
    let said = agent.stop_after(|| Ok(()))?;
    let spans = collector.spans();

    let mut linked = Tally::new("reads and writes that hold an object's key", 0.0, 0.005);
    for (transfer, span) in with_spans(&transfers, &spans) {
        let (keys, request) = (keys_in(&transfer.data), span.map(|span| spans.root(span)));
        if !keys.is_empty() {
            linked.count(
                request.filter(|it| it.is("S3")).map(|it| keys.contains(&it.get("aws.s3.key"))),
            );
        }
    }
    Ok((Scorecard(vec![Tally::of_requests(&log, &spans), linked], said), spans))
}
