//! Whose work a write to a Ratis log, or to RocksDB's write-ahead log, is: its bytes say so.

use memchr::memmem;

use super::{datanode, ratis, scm};
use crate::{CorrelationKey, protobuf::Message};

const SEGMENT_START: &[u8] = b"RaftLog1";
const CHECKSUM: usize = 4;
/// The row in which a manager notes the last log entry that a batch applies, as `term#index`.
const APPLIED: &[u8] = b"#TRANSACTIONINFO";

pub struct Entry {
    pub index: u64,
    /// Absent for a command that is not understood.
    pub correlation_key: Option<CorrelationKey>,
    /// Or else what the reply to the call that waits for it will grant.
    pub makes: Option<CorrelationKey>,
    /// Whether its write to the database will be known by its index alone.
    pub is_stored_by_index: bool,
}

/// The commands that a write to a Ratis log holds.
pub fn raft_entries(written: &[u8]) -> Vec<Entry> {
    let mut rest = written.strip_prefix(SEGMENT_START).unwrap_or(written);
    let records = std::iter::from_fn(|| {
        let record = Message::delimited(&mut rest).filter(|record| !record.0.is_empty())?;
        rest = rest.get(CHECKSUM..).unwrap_or_default();
        Some(record)
    });
    let entry = |record: Message| {
        let command = ratis::logged(record)?;
        Some(Entry {
            index: command.log_index.unwrap_or(0),
            correlation_key: command.logged_as,
            makes: scm::made_by(record.at(&[3, 1])),
            is_stored_by_index: command.name.starts_with("om."),
        })
    };
    records.filter_map(entry).collect()
}

/// The block whose row in a datanode's database has this key. [`stored_blocks`] gives its form.
pub fn block_of_row(key: &[u8]) -> Option<u64> {
    str::from_utf8(key.get(8..)?.strip_prefix(b"|")?).ok()?.parse().ok()
}

fn leading_number(bytes: &[u8]) -> Option<u64> {
    let digits = bytes.iter().take(21).take_while(|byte| byte.is_ascii_digit()).count();
    str::from_utf8(&bytes[..digits]).ok()?.parse().ok()
}

/// The index of the last log entry that a manager's batch applies.
pub fn applied_index(written: &[u8]) -> Option<u64> {
    let (length, rest) =
        written[memmem::rfind(written, APPLIED)? + APPLIED.len()..].split_first()?;
    leading_number(rest.get(..usize::from(*length))?.split(|byte| *byte == b'#').nth(1)?)
}

/// The blocks whose rows a datanode's batch writes. A row's key is its length, eight bytes of
/// the container's id, a bar, and the block's id in digits.
pub fn stored_blocks(written: &[u8]) -> Vec<CorrelationKey> {
    let block_at = |bar: usize| {
        let digits = usize::from(*written.get(bar.checked_sub(9)?)?).checked_sub(9)?;
        str::from_utf8(written.get(bar + 1..)?.get(..digits)?).ok()?.parse().ok()
    };
    let mut blocks: Vec<_> = memchr::memchr_iter(b'|', written).filter_map(block_at).collect();
    blocks.dedup();
    blocks.into_iter().map(datanode::row).collect()
}
