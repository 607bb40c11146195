//! What is asked of a running agent, and what it answers. `Status` is also `status --json`.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use borehole_model::live_finding::LiveFinding;
use serde::{Deserialize, Serialize};

use crate::{
    config::{Key, Scope, Shown},
    peer_secret::Secret,
    tap::CaptureRequest,
};

#[derive(Serialize, Deserialize)]
pub enum Request {
    Get,
    Set { scope: Scope, pairs: Vec<String>, lasting: Option<Duration> },
    Reset { scope: Option<Scope>, keys: Vec<Key> },
    Status,
    Peers,
    Dump,
    Capture(CaptureRequest),
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Settings(Vec<Shown>),
    Changed { warning: Option<String> },
    Status(Box<Status>),
    Peers { own: Option<SocketAddr>, others: Vec<SocketAddr>, secret: Secret },
    Dumped(PathBuf),
    Refused(String),
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub version: String,
    pub node: String,
    pub pid: u32,
    pub probes_attached: bool,
    /// Why the settings files as they are now have not been taken.
    pub settings_problem: Option<String>,
    pub servers: Vec<ServerStatus>,
    pub targets: Vec<TargetStatus>,
    pub peers: Vec<PeerStatus>,
    /// Absent while the history is off.
    pub history: Option<HistoryStatus>,
    /// The live findings that are open.
    pub findings: Vec<LiveFinding>,
    /// An address that most requests come from, that sends `X-Forwarded-For`, and that is not trusted.
    pub untrusted_proxy: Option<IpAddr>,
    /// Present while `--max-cpu` holds the rates down.
    pub rate_ceiling: Option<f64>,
    /// Absent while no probe of the deep tier is wanted.
    pub deep_tier: Option<DeepTierStatus>,
    /// The memory of the spans that wait for their callers' decisions.
    pub held_bytes: u64,
    /// The events that the kernel has sent.
    pub events: u64,
    pub losses: BTreeMap<String, u64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct HistoryStatus {
    pub dir: PathBuf,
    pub bytes: u64,
    pub max_bytes: u64,
    /// How far back each kind of data goes.
    pub oldest_unix_ns: BTreeMap<String, u64>,
    /// Why it cannot be written.
    pub problem: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct DeepTierStatus {
    /// Why it is on at this moment, if it is.
    pub on_for: Option<String>,
    /// Whether requests are sampled only in slots.
    pub uses_slots: bool,
    /// The share of about the last minute for which it was on.
    pub share: f64,
    /// For each reason, since the probes were attached.
    pub seconds_on: BTreeMap<String, f64>,
    pub slots: u64,
    /// Why it could not be attached or detached last time.
    pub problem: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct ServerStatus {
    pub name: String,
    pub pid: u32,
    pub traced: bool,
    /// The library through which its TLS is read; or else why it cannot be.
    pub tls: Option<String>,
    pub tls_problem: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct TargetStatus {
    pub name: String,
    pub enabled: bool,
    pub endpoint: Option<String>,
    /// Its spans go to the flight recorder.
    pub flight: bool,
    #[serde(default)]
    pub history: bool,
    pub types: Vec<String>,
    pub sample_rate: f64,
    pub spans_delivered: u64,
    pub spans_queued: u64,
    /// Why its last request failed.
    pub problem: Option<String>,
    pub losses: BTreeMap<String, u64>,
}

#[derive(Serialize, Deserialize)]
pub struct PeerStatus {
    pub address: String,
    /// Why traces cannot be joined with it.
    pub problem: Option<String>,
    /// How far its clock is ahead of this node's, give or take the error.
    pub clock_ahead_ns: Option<i64>,
    pub clock_error_ns: Option<u64>,
}
