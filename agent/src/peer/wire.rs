//! The gRPC service between agents, and its messages. Fields may be added; a change that an older
//! agent would misread needs a new version in the paths.

use std::sync::Arc;

use borehole_engine::{
    join::{DecisionMessage, ParentContext, RemoteDecision, Skew, TargetId},
    tier::{Announcement, Demand},
};
use borehole_model::hop::HopKey;
use prost::Message;

/// A stream of [`DecisionBatch`]s, and one of [`Receipt`]s.
pub const EXCHANGE: &str = "/borehole.peer.v1.Peer/Exchange";
/// One [`Json`] request of the control socket's, and its answer.
pub const CONFIGURE: &str = "/borehole.peer.v1.Peer/Configure";
/// One `CaptureRequest`, and `Chunk`s until a while after the caller has ended its stream.
pub const CAPTURE: &str = "/borehole.peer.v1.Peer/Capture";
/// One [`Json`] `Query`, and its replies.
pub const QUERY: &str = "/borehole.peer.v1.Peer/Query";

pub const MAX_REQUEST_SIZE: usize = 256 << 10;
/// A letter ends once it has this many keys and parent contexts, which keeps it well below that size.
const LETTER_ITEMS: usize = 1024;
/// More than an agent can have.
const MAX_DECIDERS: usize = 512;

#[derive(Clone, PartialEq, Message)]
pub struct DecisionBatch {
    /// The sender's time, when it wants a receipt.
    #[prost(fixed64, optional, tag = "1")]
    pub asked_at: Option<u64>,
    /// The sender's estimate of the receiver's clock.
    #[prost(sint64, tag = "2")]
    pub ahead: i64,
    #[prost(uint64, optional, tag = "3")]
    pub error: Option<u64>,
    #[prost(fixed64, repeated, tag = "4")]
    pub pending: Vec<u64>,
    /// The targets that have sampled the rest.
    #[prost(fixed64, repeated, tag = "5")]
    pub deciders: Vec<u64>,
    #[prost(fixed64, repeated, tag = "6")]
    pub declined: Vec<u64>,
    #[prost(message, repeated, tag = "7")]
    pub kept: Vec<Kept>,
    #[prost(message, optional, tag = "8")]
    pub deep_tier: Option<DeepTier>,
}

/// The sender's [`Announcement`]. It comes with each change, and again with each request for a receipt.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct DeepTier {
    /// As in its receipts.
    #[prost(fixed64, tag = "1")]
    pub agent: u64,
    /// An index into `DEMANDS`.
    #[prost(uint32, tag = "2")]
    demand: u32,
    #[prost(bool, tag = "3")]
    is_on: bool,
    #[prost(bool, tag = "4")]
    is_busy: bool,
}

const DEMANDS: [Demand; 4] = [Demand::Nothing, Demand::Slot, Demand::Trigger, Demand::Continuous];

impl DeepTier {
    pub fn new(agent: u64, Announcement { demand, is_on, is_busy }: Announcement) -> Self {
        let demand = DEMANDS.iter().position(|it| *it == demand).unwrap_or(0) as u32;
        Self { agent, demand, is_on, is_busy }
    }

    pub fn announcement(&self) -> Announcement {
        let demand = DEMANDS.get(self.demand as usize).copied().unwrap_or_default();
        Announcement { demand, is_on: self.is_on, is_busy: self.is_busy }
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct Kept {
    #[prost(fixed64, tag = "1")]
    key: u64,
    #[prost(fixed64, tag = "2")]
    start: u64,
    #[prost(uint64, tag = "3")]
    took: u64,
    #[prost(sint64, tag = "4")]
    shift: i64,
    #[prost(message, repeated, tag = "5")]
    by: Vec<KeptBy>,
}

#[derive(Clone, PartialEq, Message)]
struct KeptBy {
    /// An index into the letter's samples.
    #[prost(uint32, tag = "1")]
    judge: u32,
    #[prost(bytes = "vec", tag = "2")]
    trace: Vec<u8>,
    #[prost(fixed64, tag = "3")]
    parent: u64,
    #[prost(uint64, tag = "4")]
    random: u64,
    #[prost(bool, tag = "5")]
    is_sampled: bool,
    #[prost(bool, tag = "6")]
    is_whole: bool,
    #[prost(uint64, optional, tag = "7")]
    threshold: Option<u64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Receipt {
    /// Drawn when the agent starts.
    #[prost(fixed64, tag = "1")]
    pub agent: u64,
    #[prost(fixed64, tag = "2")]
    pub asked_at: u64,
    #[prost(fixed64, tag = "3")]
    pub clock: u64,
    /// The names by which its servers have been called.
    #[prost(fixed64, repeated, tag = "4")]
    pub callees: Vec<u64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Json {
    #[prost(bytes = "vec", tag = "1")]
    pub text: Vec<u8>,
}

impl DecisionBatch {
    pub fn pack<'a>(
        messages: impl Iterator<Item = &'a DecisionMessage>,
        skew: Option<Skew>,
    ) -> Vec<Self> {
        let (mut letters, mut items) = (Vec::<Self>::new(), 0);
        for message in messages {
            let fits = |letter: &Self| match message {
                DecisionMessage::Decided(_, decision) if letter.decisions() > 0 => letter
                    .deciders
                    .iter()
                    .copied()
                    .eq(decision.deciders.iter().map(|judge| judge.0)),
                _ => true,
            };
            let letter = match letters.last_mut() {
                Some(last) if items < LETTER_ITEMS && fits(last) => last,
                _ => {
                    let (ahead, error) = (skew.map_or(0, |it| it.ahead), skew.map(|it| it.error));
                    items = 0;
                    letters.push_mut(Self { ahead, error, ..Self::default() })
                }
            };
            items += message.weight();
            match message {
                DecisionMessage::Pending(key) => letter.pending.push(key.0),
                DecisionMessage::Decided(key, decision) => letter.add(*key, decision),
            }
        }
        letters
    }

    pub fn decisions(&self) -> usize {
        self.declined.len() + self.kept.len()
    }

    fn add(&mut self, HopKey(key): HopKey, decision: &RemoteDecision) {
        if self.decisions() == 0 {
            self.deciders = decision.deciders.iter().map(|judge| judge.0).collect();
        }
        let kept_by = |(target, it): &(TargetId, ParentContext)| {
            Some(KeptBy {
                judge: decision.deciders.iter().position(|judge| judge == target)? as u32,
                trace: it.trace.to_bytes().into(),
                parent: it.parent.map_or(0, |parent| u64::from_be_bytes(parent.to_bytes())),
                random: it.random,
                is_sampled: it.is_sampled,
                is_whole: it.is_whole,
                threshold: it.threshold,
            })
        };
        let by: Vec<_> = decision.parent_contexts.iter().filter_map(kept_by).collect();
        let ([start, end], shift) = (decision.times, decision.shift);
        match by.is_empty() {
            true => self.declined.push(key),
            false => {
                self.kept.push(Kept { key, start, took: end.saturating_sub(start), shift, by })
            }
        }
    }

    /// Without an estimate, the clocks could be anywhere.
    pub fn skew(&self) -> Skew {
        Skew { ahead: self.ahead, error: self.error.unwrap_or(u64::MAX) }
    }

    pub fn unpack(&self) -> impl Iterator<Item = DecisionMessage> {
        let deciders: Arc<[_]> =
            self.deciders.iter().take(MAX_DECIDERS).copied().map(TargetId).collect();
        let blank =
            RemoteDecision { deciders, parent_contexts: Vec::new(), times: [0; 2], shift: 0 };
        let declined = blank.clone();
        let kept = self.kept.iter().map(move |kept| {
            let parent_contexts =
                kept.by.iter().take(MAX_DECIDERS).filter_map(|it| it.read(&blank.deciders));
            let (parent_contexts, times) =
                (parent_contexts.collect(), [kept.start, kept.start.saturating_add(kept.took)]);
            (
                kept.key,
                RemoteDecision { parent_contexts, times, shift: kept.shift, ..blank.clone() },
            )
        });
        let decisions = kept.chain(self.declined.iter().map(move |key| (*key, declined.clone())));
        let pending = self.pending.iter().map(|key| DecisionMessage::Pending(HopKey(*key)));
        pending
            .chain(decisions.map(|(key, decision)| DecisionMessage::Decided(HopKey(key), decision)))
    }
}

impl KeptBy {
    fn read(&self, deciders: &[TargetId]) -> Option<(TargetId, ParentContext)> {
        let trace = u128::from_be_bytes(self.trace[..].try_into().ok()?);
        let parent_context = ParentContext {
            trace: Some(trace).filter(|id| *id != 0)?.into(),
            parent: (self.parent != 0).then(|| self.parent.into()),
            random: self.random,
            is_sampled: self.is_sampled,
            is_whole: self.is_whole,
            threshold: self.threshold.filter(|threshold| *threshold < 1 << 56),
        };
        Some((*deciders.get(self.judge as usize)?, parent_context))
    }
}
