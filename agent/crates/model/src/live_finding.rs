//! A finding that a running agent has opened. The history stores it, and webhooks get it, as JSON.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LiveFinding {
    pub cause: String,
    pub subject: String,
    pub severity: String,
    /// It is empty in a cluster, where the subject names the node.
    pub node: String,
    /// What is wrong, the evidence, and who is hurt.
    pub summary: String,
    pub next_step: String,
    pub start_unix_ns: u64,
    /// When it was last seen.
    pub end_unix_ns: u64,
    pub resolved: bool,
    pub example_trace_id: Option<String>,
}

impl LiveFinding {
    /// It is the same on every node, and for as long as the fault lasts.
    pub fn key(&self) -> String {
        match self.node.is_empty() {
            true => format!("{}/{}", self.cause, self.subject),
            false => format!("{}/{}@{}", self.cause, self.subject, self.node),
        }
    }

    /// The labels of its gauge, and of its alert. An empty one is to be left out.
    pub fn labels(&self) -> Vec<(&'static str, String)> {
        let Self { cause, subject, severity, node, .. } = self.clone();
        vec![("cause", cause), ("subject", subject), ("severity", severity), ("node", node)]
    }

    pub fn times(&self) -> [u64; 2] {
        [self.start_unix_ns, self.end_unix_ns]
    }
}
