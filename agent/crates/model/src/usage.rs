//! Who uses a server: requests, bytes and the drives' work, by user, bucket, prefix, client and job.

use std::{cmp::Reverse, str::FromStr};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::text;

/// The name of all that had no room for a name of its own.
pub const OTHERS: &str = "(others)";
/// The job of the work that a node does for a request that another node serves.
pub const OTHER_NODES: &str = "(other nodes)";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum UsageBy {
    Tenant,
    User,
    Bucket,
    /// A bucket, and the start of a key up to its first slash.
    Prefix,
    Client,
    /// Background work.
    Job,
}

impl UsageBy {
    pub const ALL: [Self; 6] =
        [Self::Tenant, Self::User, Self::Bucket, Self::Prefix, Self::Client, Self::Job];

    pub fn name(self) -> &'static str {
        ["tenant", "user", "bucket", "prefix", "client", "job"][self as usize]
    }
}

impl FromStr for UsageBy {
    type Err = &'static str;

    fn from_str(typed: &str) -> Result<Self, Self::Err> {
        let known = Self::ALL.into_iter().find(|by| by.name() == text::fold(typed));
        known.ok_or("give tenant, user, bucket, prefix, client or job")
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub requests: u64,
    pub errors: u64,
    pub request_bytes: u64,
    pub response_bytes: u64,
    /// The time in file calls. This and the next are estimated from the sampled traces.
    pub drive_ns: u64,
    pub drive_calls: u64,
}

impl Usage {
    pub fn bytes(&self) -> u64 {
        self.request_bytes.saturating_add(self.response_bytes)
    }

    /// What some file calls stand for, in a trace of this weight.
    pub fn of_calls(calls: u64, nanoseconds: u64, weight: f32) -> Self {
        let weigh = |number: u64| (number as f64 * f64::from(weight)).round() as u64;
        Self { drive_ns: weigh(nanoseconds), drive_calls: weigh(calls), ..Self::default() }
    }
}

impl std::ops::AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.requests = self.requests.saturating_add(other.requests);
        self.errors = self.errors.saturating_add(other.errors);
        self.request_bytes = self.request_bytes.saturating_add(other.request_bytes);
        self.response_bytes = self.response_bytes.saturating_add(other.response_bytes);
        self.drive_ns = self.drive_ns.saturating_add(other.drive_ns);
        self.drive_calls = self.drive_calls.saturating_add(other.drive_calls);
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UsageRow {
    pub by: UsageBy,
    /// It is empty for the requests that have no such name.
    pub name: String,
    #[serde(flatten)]
    pub usage: Usage,
}

/// Such as `photos/2026/`. It is empty without a bucket.
pub fn prefix_name(bucket: &str, prefix: &str) -> String {
    match bucket {
        "" | OTHERS => bucket.into(),
        _ => format!("{bucket}/{prefix}"),
    }
}

/// The advice for when most requests come through a proxy that is not trusted.
pub fn proxy_advice(address: &str) -> String {
    let flag = if address.parse::<std::net::IpAddr>().is_ok() { address } else { "ADDRESS" };
    format!(
        "most requests come from one address that sends X-Forwarded-For, so the clients behind it are not told apart; if it is your proxy, trace with --trusted-proxies {flag}"
    )
}

/// Adds up the usage of each name. Within each kind of name, those that load the drives most come first.
pub fn sum_up(parts: impl IntoIterator<Item = UsageRow>) -> Vec<UsageRow> {
    let mut sums = HashMap::<_, Usage>::default();
    for UsageRow { by, name, usage } in parts {
        *sums.entry((by, name)).or_default() += usage;
    }
    let mut rows: Vec<_> =
        sums.into_iter().map(|((by, name), usage)| UsageRow { by, name, usage }).collect();
    let rank = |it: &UsageRow| (it.by, Reverse((it.usage.drive_ns, it.usage.requests)));
    rows.sort_by(|a, b| rank(a).cmp(&rank(b)).then_with(|| a.name.cmp(&b.name)));
    rows
}

/// The tenant of each access key.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tenants(pub HashMap<String, String>);

impl Tenants {
    pub fn of(&self, user: &str) -> Option<&str> {
        self.0.get(user).map(String::as_str)
    }
}
