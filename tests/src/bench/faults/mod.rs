//! Faults of the collector, the agent, the server and its clients, each under load. The client's
//! log and the collectors' counts are held against what the agent says that it lost.

mod clients;
mod collectors;
mod load;
mod processes;
mod trial;

use std::time::Duration;

use anyhow::Result;
pub use trial::Account;

use crate::backends::collector::Answer;

pub type Fault = (&'static str, fn() -> Result<Account>);

const fn refusal(status: u16, retry_after: Option<u32>) -> Answer {
    Answer::Refuse { status, retry_after }
}

pub const ALL: [Fault; 15] = [
    ("collector-down", collectors::down),
    ("collector-slow", || collectors::answering(Answer::Late(Duration::from_secs(5)))),
    ("collector-429", || collectors::answering(refusal(429, Some(2)))),
    ("collector-503", || collectors::answering(refusal(503, None))),
    ("collector-400", || collectors::answering(refusal(400, None))),
    ("collector-413", || collectors::answering(refusal(413, None))),
    ("collector-partial", || collectors::answering(Answer::Reject { spans: 1 })),
    ("ring-overrun", processes::ring_overrun),
    ("agent-stopped", processes::agent_stopped),
    ("agent-killed", processes::agent_killed),
    ("server-killed", processes::server_killed),
    ("idle-connections", clients::idle_connections),
    ("short-connections", clients::short_connections),
    ("large-object", clients::large_object),
    ("not-http", clients::not_http),
];
