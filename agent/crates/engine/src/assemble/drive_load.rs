//! The trace of a second in which others used a server's drive: a span for each user.

use std::cmp::Reverse;

use borehole_common::maps::Usage;
use borehole_model::{
    event::{Draw, DriveLoad, UserKind},
    span::{Attr, Attributes, name},
    trace_type::TraceType::Wait,
};

use super::{
    Assembler,
    draft::Origin,
    tree::{Leaf, ROOT},
};
use borehole_model::span::Evidence;

const MOST_USERS: usize = 12;
/// Others must have queued this many requests, or bytes.
const NOTABLE: (u64, u64) = (20, 1 << 20);

impl Assembler {
    pub fn drive_load(
        &mut self,
        DriveLoad { disk, times: [start, end], servers, users }: DriveLoad,
    ) {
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
        let mut users: Vec<_> = users.into_iter().collect();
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
        let users: Vec<_> = users.into_iter().take(MOST_USERS).map(of_user).collect();
        for (_, process) in self.processes.iter_mut().filter(|(pid, _)| servers.contains(pid)) {
            let (draw, budget) = (Draw(self.random.u64(..)).in_detail(), &mut self.budget);
            let Some(id) = process.open(Origin::Shared, draw, start, budget) else { continue };
            let parent = process.add(id, ROOT, whole.clone(), budget).unwrap_or(ROOT);
            users.iter().for_each(|user| _ = process.add(id, parent, user.clone(), budget));
        }
    }
}
