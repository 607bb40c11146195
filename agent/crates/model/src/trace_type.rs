//! The types that spans are sorted into, and sets of them.

use std::{fmt, str::FromStr};

use crate::text;

macro_rules! trace_types {
    ($($variant:ident $name:literal $meaning:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Deserialize)]
        #[serde(try_from = "String")]
        pub enum TraceType { $($variant,)+ }

        impl TraceType {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            pub fn meaning(self) -> &'static str {
                match self { $(Self::$variant => $meaning,)+ }
            }
        }
    };
}

trace_types! {
    Admin "Admin" "requests to the admin API and the console",
    BatchExpire "BatchExpire" "batch jobs that expire objects",
    BatchKeyRotation "BatchKeyRotation" "batch jobs that rotate objects' encryption keys",
    BatchReplication "BatchReplication" "batch jobs that copy objects to or from another server",
    Bootstrap "Bootstrap" "the steps of a server's start",
    Decommission "Decommission" "moving objects off a pool that is being retired",
    Disk "Disk" "block requests, from queueing to completion",
    Formatting "Formatting" "loading and writing the drives' format",
    Ftp "FTP" "FTP and SFTP commands",
    Healing "Healing" "checking and rebuilding objects, buckets and drives",
    Iam "IAM" "policy checks, changes to users and policies, and STS requests",
    Ilm "ILM" "lifecycle expiry, and transition to a tier",
    Internal "Internal" "the server's own objects, health checks, and calls between nodes",
    Kms "KMS" "key generation and decryption, and requests to the KMS API",
    Network "Network" "DNS lookups, connects, and waits for webhooks and other services",
    Object "Object" "calls of the object layer",
    Os "OS" "system calls on files",
    Rebalance "Rebalance" "moving objects to even out pools",
    Replication "Replication" "copying new objects and deletes to a replication target",
    ReplicationResync "ReplicationResync" "copying a whole bucket to its replication target again",
    Rpc "RPC" "Hadoop RPC, gRPC and Ratis calls, as Ozone and HDFS make them",
    S3 "S3" "S3 requests",
    Scanner "Scanner" "the background scan of all objects",
    Storage "Storage" "calls on one drive",
    Tables "Tables" "requests to an Iceberg REST catalog",
    Wait "Wait" "locks, sleeps, pauses and waits for a CPU; each request's time budget",
}

impl TraceType {
    pub fn span_name(self, operation: &str) -> String {
        format!("{}.{operation}", self.name().to_lowercase())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("unknown type {0:?}; choose from all, {names}", names = TypeSet::ALL.names().join(", "))]
pub struct UnknownType(String);

impl FromStr for TraceType {
    type Err = UnknownType;

    fn from_str(typed: &str) -> Result<Self, UnknownType> {
        let wanted = text::fold(typed);
        let found = Self::ALL.iter().find(|known| known.name().eq_ignore_ascii_case(&wanted));
        found.copied().ok_or_else(|| UnknownType(typed.to_owned()))
    }
}

impl TryFrom<String> for TraceType {
    type Error = UnknownType;

    fn try_from(typed: String) -> Result<Self, UnknownType> {
        typed.parse()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TypeSet(u32);

impl TypeSet {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self((1 << TraceType::ALL.len()) - 1);

    pub fn contains(self, member: TraceType) -> bool {
        self.0 & (1 << member as u32) != 0
    }

    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn iter(self) -> impl Iterator<Item = TraceType> {
        TraceType::ALL.iter().copied().filter(move |member| self.contains(*member))
    }

    pub fn names(self) -> Vec<String> {
        self.iter().map(|member| member.name().to_lowercase()).collect()
    }
}

impl FromIterator<TraceType> for TypeSet {
    fn from_iter<I: IntoIterator<Item = TraceType>>(members: I) -> Self {
        Self(members.into_iter().fold(0, |bits, member| bits | 1 << member as u32))
    }
}

impl FromStr for TypeSet {
    type Err = UnknownType;

    fn from_str(typed: &str) -> Result<Self, UnknownType> {
        let mut set = Self::NONE;
        for item in text::items(typed) {
            set = set.union(match item.eq_ignore_ascii_case("all") {
                true => Self::ALL,
                false => Self::from_iter([item.parse()?]),
            });
        }
        if set == Self::NONE { Err(UnknownType(typed.to_owned())) } else { Ok(set) }
    }
}

impl fmt::Display for TypeSet {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::ALL {
            out.write_str("all")
        } else {
            out.write_str(&self.names().join(","))
        }
    }
}

/// How far down to look. Each level includes those before it, and costs the server more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    #[default]
    Sockets,
    Files,
    Drives,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spelling_ignores_case_spaces_and_quotes() {
        let set: TypeSet = "\" S3, batch expire ,Replication-Resync,os\"".parse().unwrap();
        assert_eq!(set.to_string(), "batchexpire,os,replicationresync,s3");
        assert_eq!("ALL".parse::<TypeSet>().unwrap().iter().count(), 26);
    }

    #[test]
    fn an_unknown_or_missing_type_is_refused_with_the_choices() {
        let message = "s3,sotrage".parse::<TypeSet>().unwrap_err().to_string();
        assert!(message.contains("\"sotrage\"") && message.contains("storage"), "{message}");
        assert!(" , ".parse::<TypeSet>().is_err());
    }
}
