//! The trace of a second in which others used a server's drive: a span for each user.

use std::cmp::Reverse;

use borehole_common::maps::Usage;
use borehole_model::{
    event::{DriveLoad, UserKind},
    span::{Attr, Attributes, Evidence, name},
    trace_type::TraceType::Wait,
};

use super::{
    table::TraceTable,
    tree::{Leaf, ROOT},
};

const MAX_USERS: usize = 12;
/// Others must have queued this many requests, or bytes.
const NOTABLE: (u64, u64) = (20, 1 << 20);

pub fn add(table: &mut TraceTable, load: &DriveLoad) {
    let DriveLoad { ref disk, times: [start, end], ref users, .. } = *load;
    let others = users.iter().filter(|((kind, _), _)| *kind != UserKind::Traced);
    let (requests, bytes) =
        others.fold((0, 0), |sum, (_, it)| (sum.0 + it.requests, sum.1 + it.bytes));
    if requests < NOTABLE.0 && bytes < NOTABLE.1 {
        return;
    }
    let leaf = |name, bytes| Leaf {
        subject: Some(disk.clone()),
        bytes: Some(bytes),
        ..Leaf::new(name, Wait, Evidence::Device, start, end)
    };
    let whole = leaf(name::DRIVE_LOAD, users.values().map(|usage| usage.bytes).sum());
    let mut users: Vec<_> = users.clone().into_iter().collect();
    users.sort_by_key(|((kind, _), it)| {
        (*kind != UserKind::Traced, Reverse((it.bytes, it.requests)))
    });
    let of_user = |((kind, name), usage): ((UserKind, String), Usage)| {
        let mut more = Attributes::default();
        more.set(Attr::Owner, name);
        more.set(Attr::OwnerKind, kind.name());
        more.set(Attr::BlockRequests, usage.requests);
        Leaf { more: Some(more.into()), ..leaf("wait.DriveUser", usage.bytes) }
    };
    let Some(id) = table.open_shared(start) else { return };
    let parent = table.add(id, ROOT, whole).unwrap_or(ROOT);
    users.into_iter().take(MAX_USERS).for_each(|user| _ = table.add(id, parent, of_user(user)));
}
