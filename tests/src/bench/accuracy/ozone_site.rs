//! How right the traces of a secure Ozone with three managers and erasure coding are, by its audit
//! logs, its block files and strace.

use std::{
    collections::{BTreeSet, HashMap},
    process::Command,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::Result;

use super::{
    ozone::{AUDITED, block_at, block_owners, writes},
    tally::{Scorecard, Tally},
    transfers::{Strace, keys_in},
};
use crate::{
    process::output,
    recording::Recording,
    servers::{
        minio::{BUCKET, Logged},
        ozone::Ozone,
        ozone_site::STRIPED,
    },
    spans::{Span, Spans},
};

/// With three cells of 1 MiB to a stripe, this is two stripes.
const LARGE: usize = 4_000_000;

/// Writes and reads `count` keys in each bucket, from number `first` on. A tenth of them are large.
fn load(ozone: &Ozone, first: usize, count: usize) -> Result<Vec<Logged>> {
    let (mut log, large) = (Vec::new(), count / 10);
    for (bucket, first) in [(BUCKET, first), (STRIPED, first + count)] {
        for (keys, size) in [([first, large], LARGE), ([first + large, count - large], 5000)] {
            let arguments = format!("write,read {bucket} {} {} 4 {size}", keys[0], keys[1]);
            log.extend(ozone.s3.boto3("key_load.py", &arguments)?);
        }
    }
    // A follower stores a block once it hears that the others have it.
    std::thread::sleep(Duration::from_secs(3));
    Ok(log)
}

/// The first message on each TLS connection that is older than the agent cannot be read, so the
/// measured keys come after some others.
pub fn measure(ozone: &Ozone, keys: usize) -> Result<(Scorecard, Spans, Recording)> {
    let recording = Recording::reserve()?;
    let mut agent = ozone.trace(&format!("record -o {recording}"))?;
    load(ozone, 1000, 10)?;
    let since = UNIX_EPOCH.elapsed()?.as_nanos() as u64;
    let audited = |manager| Ok((ozone.pid(manager), ozone.audit_log(manager)?));
    let audit_logs = || ozone.managers().map(audited).collect::<Result<Vec<_>>>();
    let before = audit_logs()?;
    let datanodes: Vec<_> = ozone.datanodes().map(|it| ozone.pid(it)).collect();
    let strace = Strace::attach(&datanodes, "lseek,write")?;
    let log = load(ozone, 0, keys / 2)?;
    let (transfers, said) = (strace.finish()?, agent.stop()?);
    let mut spans = recording.spans()?.all;
    spans.retain(|span| span.start >= since);
    let (spans, after) = (Spans::new(spans), audit_logs()?);

    let audited = before.iter().zip(&after).flat_map(|((pid, before), (_, after))| {
        after[before.len()..].lines().filter_map(move |line| {
            let (_, name) = AUDITED.iter().find(|(op, _)| line.contains(op))?;
            Some(format!("{name} {} {pid}", keys_in(line).first()?))
        })
    });
    let of_keys = spans.all.iter().filter(|it| AUDITED.iter().any(|(_, name)| it.name == *name));
    let of_keys = of_keys.filter(|it| it.served).map(|it| it.line(&["aws.s3.key", "process.pid"]));
    let [chunks, ..] = writes(&transfers, &spans);
    let tallies = vec![
        Tally::of_requests(&log, &spans),
        Tally::compare("CreateKey and CommitKey in three audit logs", audited, of_keys),
        chunks.with_goal(0.99, 0.0),
        whole_keys(ozone, &log, &spans)?,
    ];
    Ok((Scorecard(tallies, said), spans, recording))
}

/// For each key, the pid of each datanode that has a part of it. Parity has no marks, but is in a
/// file of the same name.
fn holders(ozone: &Ozone) -> Result<HashMap<String, BTreeSet<String>>> {
    let mut keys = HashMap::new();
    for datanode in ozone.datanodes() {
        let owners = block_owners(&ozone.home(datanode))?.into_iter();
        keys.extend(owners.filter_map(|(path, key)| Some((block_at(&path)?.to_owned(), key))));
    }
    let mut holders = HashMap::<_, BTreeSet<_>>::new();
    for datanode in ozone.datanodes() {
        let filter = ["-name", "*.block", "-size", "+0"];
        let files = output(Command::new("find").arg(ozone.home(datanode)).args(filter))?;
        for key in files.lines().filter_map(|path| keys.get(block_at(path)?)) {
            holders.entry(key.clone()).or_default().insert(ozone.pid(datanode).to_string());
        }
    }
    Ok(holders)
}

fn whole_keys(ozone: &Ozone, log: &[Logged], spans: &Spans) -> Result<Tally> {
    let (holders, mut tally) =
        (holders(ozone)?, Tally::new("writes and reads that are one whole trace", 0.99, 0.0));
    for logged in log {
        let request = spans.request(&format!("s3.{}", logged.operation), &logged.key);
        let below: Vec<&Span> = request.into_iter().flat_map(|it| spans.below(it)).collect();
        let served = |name| below.iter().filter(|it| it.served && it.name == name).count();
        let moved = |call: &str| -> BTreeSet<_> {
            let of_blocks = below.iter().filter(|it| block_at(it.get("file.path")).is_some());
            let calls = of_blocks.filter(|it| it.name.contains(call));
            calls.map(|it| it.get("process.pid").to_owned()).collect()
        };
        let own = &holders[&logged.key];
        let is_whole = match &*logged.operation {
            "PutObject" => {
                let calls = ["om.CreateKey", "scm.AllocateScmBlock", "om.CommitKey"].map(served);
                calls == [3, 1, 3] && moved("write") == *own
            }
            _ => served("om.GetKeyInfo") == 1 && !moved("read").is_empty(),
        };
        if !is_whole {
            eprintln!("{} {} is not whole", logged.operation, logged.key);
        }
        tally.count(is_whole.then(|| moved("").is_subset(own)));
    }
    Ok(tally)
}
