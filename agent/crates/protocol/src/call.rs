//! One remote call, and how it ended.

use std::borrow::Cow;

use borehole_model::{
    event::Task,
    hop::HopKey,
    span::{Caller, Incomplete},
    time::KernelTime,
};

use crate::CorrelationKey;

/// What both ends of a call can name it by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallId {
    /// The protocol's own ids, which pass through a proxy.
    Global(HopKey),
    /// Ids that mean something only within the connection.
    OnConnection(HopKey),
}

/// A message of the Raft protocol, with its group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RaftMessage {
    /// Only a leader sends it.
    Append(CorrelationKey),
    /// A candidate asks for a vote.
    Vote(CorrelationKey),
}

/// What a request asks for.
#[derive(Clone, Debug, Default)]
pub struct Command {
    /// Owned where the peer chose it.
    pub name: Cow<'static, str>,
    /// Its name on the calling side, where a leader only passes it on to a follower.
    pub sent_as: Option<&'static str>,
    pub volume: Option<String>,
    pub bucket: Option<String>,
    pub key: Option<String>,
    pub prefix: Option<String>,
    pub user: Option<String>,
    pub container: Option<u64>,
    pub block: Option<u64>,
    pub offset: Option<u64>,
    pub size: Option<u64>,
    pub log_index: Option<u64>,
    pub caller: Option<Caller>,
    pub id: Option<CallId>,
    pub writes: bool,
    /// A heartbeat, or the like.
    pub is_routine: bool,
    /// It stands for a stream or a connection, which may rightly last for days.
    pub is_stream: bool,
    /// The thread that sends the reply did nothing else since its last one.
    pub is_run_by_replier: bool,
    /// What its entry in a replicated log shows.
    pub logged_as: Option<CorrelationKey>,
    /// What its write to a database shows.
    pub stored_as: Option<CorrelationKey>,
    /// What the work that sends it holds.
    pub sent_for: Option<CorrelationKey>,
    /// Or else that work's own reply will pass on what this one's grants.
    pub is_passed_on: bool,
    /// Or else what an earlier call holds that this one goes on from, such as a refused attempt.
    pub continues: Option<CorrelationKey>,
    /// What the paths of the files that it copies show.
    pub copies: Option<CorrelationKey>,
    pub raft: Option<RaftMessage>,
    /// Where no request causes it, the name of the work that it begins, whose later calls use its grants.
    pub begins: Option<&'static str>,
}

#[derive(Clone, Debug)]
pub struct Call {
    pub command: Command,
    pub system: Option<&'static str>,
    pub method: Option<String>,
    pub start: KernelTime,
    pub request_bytes: u64,
}

/// What a reply says.
#[derive(Clone, Debug, Default)]
pub struct Reply {
    pub status: Option<Cow<'static, str>>,
    pub is_refusal: bool,
    /// The refusal is the server's fault, and not the caller's.
    pub is_fault: bool,
    /// The caller will try the same call again, perhaps on another server.
    pub is_retried: bool,
    /// How many nanoseconds the server says that it waited for its locks, and then held them.
    pub lock_times: Option<[u64; 2]>,
    /// It answers a heartbeat with orders.
    pub has_news: bool,
    pub container: Option<u64>,
    pub block: Option<u64>,
    pub size: Option<u64>,
    pub log_index: Option<u64>,
    /// Ids that the caller's later calls will carry.
    pub grants: Vec<CorrelationKey>,
}

impl Reply {
    pub fn success(status: &'static str) -> Self {
        Self { status: Some(status.into()), ..Self::default() }
    }

    pub fn fault(status: impl Into<Cow<'static, str>>) -> Self {
        Self { status: Some(status.into()), is_refusal: true, is_fault: true, ..Self::default() }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Outcome {
    pub reply: Reply,
    pub end: KernelTime,
    /// Who moved the reply's last byte.
    pub task: Option<Task>,
    pub response_bytes: u64,
    /// What was sent after the call began.
    pub more_request_bytes: u64,
    pub incomplete: Option<Incomplete>,
    /// Of traffic that cannot be read: its turns, and their total and longest wait in nanoseconds.
    pub turns: Option<[u64; 3]>,
}

impl Outcome {
    pub fn new(reply: Reply, end: KernelTime) -> Self {
        Self { reply, end, ..Self::default() }
    }

    pub fn unseen(reason: Incomplete, end: KernelTime) -> Self {
        Self { incomplete: Some(reason), end, ..Self::default() }
    }
}

/// What a connection tells the next stage. Calls are numbered within their connection.
pub enum Step {
    Began(u64, Box<Call>),
    Ended(u64, Box<Outcome>),
    LostTrack,
    /// A reply to a request that was not seen.
    Unpaired,
}
