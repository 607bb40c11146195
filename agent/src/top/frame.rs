//! What `top` shows at one moment, of one node or of several. It is also `top --json`.

use std::{cmp::Reverse, collections::BTreeMap};

use borehole_model::{
    event::Pid,
    usage::{self, UsageRow},
};
use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use crate::metrics::RateSummary;

pub const MAX_ROWS: usize = 1000;

#[derive(Default, Serialize, Deserialize)]
pub struct Frame {
    pub time: String,
    /// The time that `operations`, `drives` and `usage` cover.
    pub period_ns: u64,
    pub nodes: Vec<String>,
    pub request_count: usize,
    pub requests: Vec<Request>,
    pub calls: Vec<Call>,
    pub blocks: Vec<Block>,
    pub operations: Vec<RateSummary>,
    pub drives: Vec<RateSummary>,
    pub usage: Vec<UsageRow>,
    pub losses: BTreeMap<String, u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Request {
    #[serde(flatten)]
    pub summary: Summary,
    pub state: State,
    pub silent_ns: u64,
    /// Its oldest.
    pub call: Option<Call>,
    pub same_key: Vec<Summary>,
    /// The nodes whose answers are late.
    pub waiting_for: Vec<Callee>,
    /// The call from another node that it serves. Only the agents' own frames have this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hop: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Unread,
    FileCall,
    SameKey,
    Receiving,
    Sending,
    Working,
}

#[derive(Serialize, Deserialize)]
pub struct Callee {
    pub node: String,
    /// The drive on which that node has a file call for it.
    pub drive: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hop: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Summary {
    pub age_ns: u64,
    pub node: String,
    pub pid: Pid,
    pub operation: String,
    pub bucket: Option<String>,
    pub key: Option<String>,
    pub user: Option<String>,
    pub client: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Call {
    pub age_ns: u64,
    /// No probe saw it begin, so it is at least that old.
    pub began_earlier: bool,
    pub node: String,
    pub pid: Pid,
    pub name: String,
    pub path: Option<String>,
    pub drive: Option<String>,
    pub kernel_function: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Block {
    pub age_ns: u64,
    pub node: String,
    pub name: String,
    pub device: String,
    pub bytes: u32,
}

impl Frame {
    /// Puts the frames of several nodes together. A call that one node serves for a request on
    /// another becomes part of that request.
    pub fn merge(frames: Vec<Self>) -> Self {
        let (mut all, is_cluster) = (Self::default(), frames.len() > 1);
        for mut frame in frames {
            if let Some(node) = frame.nodes.first().filter(|_| is_cluster) {
                frame.drives.iter_mut().for_each(|it| it.place = format!("{node}:{}", it.place));
            }
            (all.time, all.period_ns) =
                (frame.time.max(all.time), frame.period_ns.max(all.period_ns));
            all.request_count += frame.request_count;
            all.nodes.extend(frame.nodes);
            all.requests.extend(frame.requests);
            all.calls.extend(frame.calls);
            all.blocks.extend(frame.blocks);
            all.drives.extend(frame.drives);
            all.usage.extend(frame.usage);
            frame.operations.into_iter().for_each(|it| it.add_to(&mut all.operations));
            frame
                .losses
                .into_iter()
                .for_each(|(name, count)| *all.losses.entry(name).or_default() += count);
        }
        all.join_calls();
        all.usage = usage::sum_up(all.usage);
        all.requests.sort_by_key(|request| Reverse(request.summary.age_ns));
        all.calls.sort_by_key(|call| Reverse((call.began_earlier, call.age_ns)));
        all.blocks.sort_by_key(|block| Reverse(block.age_ns));
        for rates in [&mut all.operations, &mut all.drives] {
            rates.sort_by_key(|it| Reverse(it.total_ns()));
        }
        all.requests.truncate(MAX_ROWS);
        all.calls.truncate(MAX_ROWS);
        all.blocks.truncate(MAX_ROWS);
        all
    }

    fn join_calls(&mut self) {
        let place = |it: &Request| {
            (it.summary.node.clone(), it.call.as_ref().and_then(|it| it.drive.clone()))
        };
        let served: HashMap<_, _> =
            self.requests.iter().filter_map(|it| Some((it.hop?, place(it)))).collect();
        let mut joined = HashSet::default();
        for Request { waiting_for, .. } in &mut self.requests {
            for callee in waiting_for.iter_mut() {
                if let Some((hop, (node, drive))) =
                    callee.hop.take().and_then(|it| served.get_key_value(&it))
                {
                    (callee.node, callee.drive) = (node.clone(), drive.clone());
                    joined.insert(*hop);
                }
            }
            waiting_for.sort_by_key(|it| (it.node.clone(), Reverse(it.drive.clone())));
            waiting_for.dedup_by(|next, kept| {
                next.node == kept.node && (next.drive.is_none() || next.drive == kept.drive)
            });
        }
        self.requests
            .retain_mut(|request| request.hop.take().is_none_or(|hop| !joined.contains(&hop)));
        self.request_count = self.request_count.saturating_sub(joined.len());
    }
}
