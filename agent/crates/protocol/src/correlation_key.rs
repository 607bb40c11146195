//! Evidence that two pieces of work belong together: a hash of an id that both carry.

use std::hash::{BuildHasher, Hash};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CorrelationKey(u64);

impl CorrelationKey {
    pub fn of(ids: impl Hash) -> Self {
        Self(foldhash::quality::FixedState::default().hash_one(ids))
    }

    /// A gateway passes a request's signature on, for the server behind it to check.
    pub fn signature(signature: &[u8]) -> Self {
        Self::of(("signature", signature))
    }

    /// `bucket/key`, as a path may end.
    pub fn object(name: &str) -> Self {
        Self::of(("object", name))
    }

    pub fn container_files(container: u64) -> Self {
        Self::of(("container files", container))
    }

    pub fn block_file(block: u64) -> Self {
        Self::of(("block file", block))
    }
}
