//! The types that spans are sorted into, and sets of them.

use std::{fmt, str::FromStr};

use crate::text;

macro_rules! trace_types {
    ($($variant:ident $name:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Deserialize)]
        #[serde(try_from = "String")]
        pub enum TraceType { $($variant,)+ }

        impl TraceType {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }
        }
    };
}

trace_types! {
    Admin "Admin", BatchExpire "BatchExpire", BatchKeyRotation "BatchKeyRotation",
    BatchReplication "BatchReplication", Bootstrap "Bootstrap", Decommission "Decommission",
    Disk "Disk", Formatting "Formatting", Ftp "FTP", Healing "Healing", Iam "IAM", Ilm "ILM",
    Internal "Internal", Kms "KMS", Network "Network", Object "Object", Os "OS",
    Rebalance "Rebalance", Replication "Replication", ReplicationResync "ReplicationResync",
    Rpc "RPC", S3 "S3", Scanner "Scanner", Storage "Storage", Tables "Tables", Wait "Wait",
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
