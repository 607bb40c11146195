//! Divides a request's critical path among the places where it spent its time.

use std::collections::BTreeMap;

use borehole_model::{
    span::{Attr, Incomplete, name},
    trace_type::TraceType::{Disk, Internal, Os, Rpc, Storage},
};

use super::{
    critical_path,
    drives::{DriveId, Drives},
    hardware,
    labels::Label,
    links::is_in_transit,
    stalls::Stalls,
    store::Span,
    tree::Tree,
};

const MAX_LEVELS: usize = 32;

/// `Name` is text while a trace is read, and a label once it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Place<Name = Label> {
    Drive(DriveId),
    /// File calls whose drive is not known.
    FileSystem,
    /// On the way to and from this host.
    Link(Label),
    /// In a call to another node, whose own spans are missing.
    Peer(Name),
    Service(Name),
    NameServer(Name),
    Client,
    Unread,
    Queue,
    /// Between the attempts of a call, during an election that this host has won.
    Election(Label),
    Paused,
    Throttled,
    CpuWait,
    OnCpu,
    /// Asleep in this function.
    Blocked(Name),
    /// Nothing was recorded of this time, because the trace is a summary or has no time budget.
    Unseen,
    Unexplained,
}

impl Place<String> {
    pub fn labelled(&self, label: impl FnOnce(&str) -> Label) -> Place {
        match self {
            Self::Drive(drive) => Place::Drive(*drive),
            Self::FileSystem => Place::FileSystem,
            Self::Link(host) => Place::Link(*host),
            Self::Peer(name) => Place::Peer(label(name)),
            Self::Service(name) => Place::Service(label(name)),
            Self::NameServer(name) => Place::NameServer(label(name)),
            Self::Client => Place::Client,
            Self::Unread => Place::Unread,
            Self::Queue => Place::Queue,
            Self::Election(host) => Place::Election(*host),
            Self::Paused => Place::Paused,
            Self::Throttled => Place::Throttled,
            Self::CpuWait => Place::CpuWait,
            Self::OnCpu => Place::OnCpu,
            Self::Blocked(name) => Place::Blocked(label(name)),
            Self::Unseen => Place::Unseen,
            Self::Unexplained => Place::Unexplained,
        }
    }
}

/// Some nanoseconds of a critical path.
pub struct Part {
    pub place: Place<String>,
    pub host: Label,
    /// The span that they are in.
    pub node: usize,
    pub time: u64,
    /// How much time healthy hardware could take there.
    pub allowance: f64,
}

pub struct Breakdown<'a> {
    pub tree: &'a Tree<'a>,
    /// Of each resource.
    pub hosts: &'a [Label],
    pub drives: &'a Drives,
    /// Of each node.
    pub drive_of: &'a [Option<DriveId>],
    pub stalls: &'a Stalls,
}

impl Breakdown<'_> {
    /// The parts add up to the length of `top`.
    pub fn of(&self, top: usize) -> Vec<Part> {
        let (mut parts, mut gaps) = (Vec::new(), BTreeMap::<usize, Vec<(usize, u64)>>::new());
        for (index, own) in critical_path(self.tree, top) {
            let left = self.add_call(index, own, &mut parts);
            gaps.entry(self.served_above(index, top)).or_default().push((index, left));
        }
        for (served, gaps) in gaps {
            self.fill_gaps(served, top, gaps, &mut parts);
        }
        parts
    }

    fn part(&self, place: Place<String>, node: usize, time: u64, allowance: f64) -> Part {
        Part { place, host: self.hosts[self.tree[node].resource as usize], node, time, allowance }
    }

    fn served_above(&self, index: usize, top: usize) -> usize {
        let upwards = std::iter::successors(Some(index), |at| self.tree.0[*at].parent);
        upwards.take(MAX_LEVELS).find(|at| self.tree[*at].served || *at == top).unwrap_or(top)
    }

    fn on_drive(&self, node: usize) -> Place<String> {
        self.drive_of[node].map_or(Place::FileSystem, Place::Drive)
    }

    /// Adds the parts of a span that is a call, and returns the time that is left.
    fn add_call(&self, index: usize, own: u64, parts: &mut Vec<Part>) -> u64 {
        let (tree, span) = (self.tree, &self.tree[index]);
        let callee = tree.children(index).find(|it| span.outgoing && tree[*it].served);
        let stall = self.stall_in(index, callee).map(|it| Part { time: it.time.min(own), ..it });
        let own = own - stall.as_ref().map_or(0, |it| it.time);
        parts.extend(stall);
        let transfer = hardware::network_transfer(span.bytes_moved());
        let (place, node, allowance) = match tree.0[index].parent.filter(|it| tree[*it].is(Os)) {
            Some(call) => (self.on_drive(call), call, 0.0),
            None if span.is(Os) || span.is(Disk) => {
                (self.on_drive(index), index, hardware::file_call(span))
            }
            None if span.name == name::LOCK => {
                (Place::Blocked(name::LOCK.into()), index, hardware::QUEUE)
            }
            None if let Some(callee) = callee => {
                let allowance =
                    if is_in_transit(span) { hardware::ROUND_TRIP + transfer } else { own as f64 };
                (Place::Link(self.hosts[tree[callee].resource as usize]), index, allowance)
            }
            None if let Some(service) = tree.service_called_by(index) => {
                (Place::Service(service), index, span.count() as f64 * hardware::SERVICE + transfer)
            }
            None if span.outgoing
                && (span.is(Internal) || span.is(Rpc))
                && !span.is_marked(Incomplete::Encrypted) =>
            {
                let peer = span.text(Attr::ServerAddress).unwrap_or_default();
                (Place::Peer(peer.into()), index, hardware::request(span.bytes_moved()))
            }
            None => return own,
        };
        parts.push(self.part(place, node, own, allowance));
        0
    }

    /// The part of an outgoing call that was a lookup, or a pause of its callee.
    fn stall_in(&self, index: usize, callee: Option<usize>) -> Option<Part> {
        let call = Some(&self.tree[index]).filter(|call| call.outgoing)?;
        let lookup = |time, server: &str| {
            self.part(Place::NameServer(server.into()), index, time, hardware::LOOKUP)
        };
        match callee {
            _ if call.name == name::LOOKUP => {
                Some(lookup(call.took, call.text(Attr::ServerAddress).unwrap_or_default()))
            }
            Some(callee) => {
                let served = &self.tree[callee];
                let ways = [[call.start, served.start], [served.end(), call.end()]];
                let paused =
                    ways.into_iter().map(|way| self.stalls.paused(served.resource, way)).sum();
                Some(self.part(Place::Paused, callee, paused, hardware::PAUSE))
            }
            None => self.stalls.looking_up(call).map(|(time, server)| lookup(time, server)),
        }
    }

    /// The time budget says what the gaps between calls were. When each part fell is not recorded,
    /// so they go to the longest gaps.
    fn fill_gaps(
        &self,
        served: usize,
        top: usize,
        mut gaps: Vec<(usize, u64)>,
        parts: &mut Vec<Part>,
    ) {
        let span = &self.tree[served];
        let is_own = |part: &Part| self.served_above(part.node, top) == served;
        let taken = |is_of_kind: fn(&Place<String>) -> bool| -> u64 {
            parts.iter().filter(|it| is_of_kind(&it.place) && is_own(it)).map(|it| it.time).sum()
        };
        let in_files = taken(|it| matches!(it, Place::Drive(_) | Place::FileSystem));
        let in_locks = taken(|it| matches!(it, Place::Blocked(_)));
        let mut fillers =
            self.budget(served, in_files, in_locks, gaps.iter().map(|(_, time)| time).sum());
        gaps.sort_by_key(|(_, time)| std::cmp::Reverse(*time));
        let is_seen =
            span.number(Attr::Unexplained).is_some() && span.text(Attr::Incomplete).is_none();
        for (node, mut gap) in gaps.into_iter().filter(|(_, gap)| *gap > 0) {
            for filler in fillers.iter_mut().filter(|filler| filler.time > 0) {
                let time = gap.min(filler.time);
                (gap, filler.time) = (gap - time, filler.time - time);
                let allowance = std::mem::take(&mut filler.allowance);
                parts.push(Part { place: filler.place.clone(), time, allowance, ..*filler });
            }
            parts.push(self.part(
                if is_seen { Place::Unexplained } else { Place::Unseen },
                node,
                gap,
                0.0,
            ));
        }
        // A process that is stopped during a call makes the call seem long.
        for mut stop in
            fillers.into_iter().filter(|it| matches!(it.place, Place::Paused | Place::Throttled))
        {
            let is_call = |it: &&mut Part| {
                matches!(
                    it.place,
                    Place::Drive(_)
                        | Place::FileSystem
                        | Place::Service(_)
                        | Place::Link(_)
                        | Place::Peer(_)
                )
            };
            if let Some(call) =
                parts.iter_mut().filter(is_call).filter(|it| is_own(it)).max_by_key(|it| it.time)
            {
                stop.time = stop.time.min(call.time);
                call.time -= stop.time;
                parts.push(stop);
            }
        }
        parts.retain(|part| part.time > 0 || part.allowance > 0.0);
    }

    /// What can fill `gaps` nanoseconds, in the order in which it is used.
    fn budget(&self, served: usize, in_files: u64, in_locks: u64, gaps: u64) -> Vec<Part> {
        let (tree, span) = (self.tree, &self.tree[served]);
        let (part, bytes) =
            (|name| span.number(name).unwrap_or(0).min(span.took), span.bytes_moved());
        let below = || tree.from(served).filter(|at| tree[*at].resource == span.resource);
        let sleep = below()
            .map(|at| &tree[at])
            .filter(|it| it.name == "wait.Blocked")
            .max_by_key(|it| it.busy());
        let site = sleep
            .and_then(|it| it.text(Attr::Function).or(it.text(Attr::Thread)))
            .unwrap_or_default();
        // Calls that are folded, or that outlast the response, are in the budget and not on the path.
        let busiest = below()
            .filter(|at| tree[*at].is(Os) && !tree[*at].is_total())
            .max_by_key(|at| tree[*at].busy());
        let off_path = part(Attr::OnDisk).saturating_sub(in_files);
        let healthy_share = |call: &Span| hardware::file_call(call) / call.busy().max(1) as f64;
        let in_other_calls = busiest.map(|call| {
            self.part(
                self.on_drive(call),
                call,
                off_path,
                off_path as f64 * healthy_share(&tree[call]),
            )
        });
        let on_cpu = part(Attr::OnCpu);
        let [waits, work] = [
            vec![
                (Place::Client, span.client_wait(), hardware::client(bytes)),
                (Place::Paused, part(Attr::Paused), hardware::PAUSE),
                (Place::Throttled, part(Attr::Throttled), 0.0),
                (Place::Unread, span.unread(), hardware::QUEUE),
                (Place::Queue, part(Attr::Queued), hardware::QUEUE),
            ],
            vec![
                (
                    Place::Blocked(site.into()),
                    part(Attr::Blocked).saturating_sub(in_locks),
                    hardware::QUEUE,
                ),
                (Place::CpuWait, part(Attr::CpuWait), hardware::cpu_wait(on_cpu as f64, bytes)),
                (Place::OnCpu, on_cpu, on_cpu as f64),
            ],
        ]
        .map(|all| {
            all.into_iter()
                .map(|(place, time, allowance)| self.part(place, served, time, allowance))
        });
        let unseen = gaps.saturating_sub(span.client_wait() + span.unread());
        let of_summary =
            span.is_marked(Incomplete::Summary).then(|| self.in_summary(served, unseen));
        self.in_election(served)
            .into_iter()
            .chain(waits)
            .chain(in_other_calls)
            .chain(work)
            .chain(of_summary.flatten())
            .collect()
    }

    /// The time from each refused call to the next call, if an election went on meanwhile.
    fn in_election(&self, served: usize) -> Option<Part> {
        let (tree, span) = (self.tree, &self.tree[served]);
        self.stalls.elections([span.start, span.end()]).next()?;
        let mut calls: Vec<_> =
            tree.children(served).map(|at| &tree[at]).filter(|it| it.outgoing).collect();
        calls.sort_by_key(|call| call.start);
        let refused = calls.array_windows().filter(|[call, _]| call.text(Attr::Error).is_some());
        let pauses: Vec<_> = refused.map(|[call, next]| [call.end(), next.start]).collect();
        let elections = self.stalls.elections([pauses.first()?[0], pauses.last()?[1]]);
        let longest = elections.max_by_key(|it| it.times[1] - it.times[0])?;
        let time = pauses.iter().map(|[start, end]| end.saturating_sub(*start)).sum();
        Some(self.part(Place::Election(self.hosts[longest.winner as usize]), served, time, 0.0))
    }

    /// What is known of the file calls of a summary whose spans leave `unseen` nanoseconds open.
    fn in_summary(&self, served: usize, unseen: u64) -> Option<Part> {
        let (tree, host) = (self.tree, self.hosts[self.tree[served].resource as usize]);
        let is_stuck = |at: &usize| tree[*at].is(Os) && tree[*at].is_marked(Incomplete::Stuck);
        if let Some(call) = (0..tree.0.len()).find(is_stuck) {
            return Some(self.part(self.on_drive(call), call, unseen, 0.0));
        }
        let blocked = self
            .stalls
            .blocked_during(&tree[served], unseen)
            .filter(|_| unseen >= tree[served].took / 2);
        if let Some((time, path)) = blocked {
            let place = self.drives.of_path(host, path).map_or(Place::FileSystem, Place::Drive);
            return Some(self.part(place, served, time, 0.0));
        }
        // The drives work side by side, so only the busiest one's total is time that was waited.
        let totals =
            tree.children(served).filter(|at| tree[*at].is(Storage) && tree[*at].is_total());
        let total = totals.max_by_key(|at| tree[*at].busy())?;
        let drive = tree[total].text(Attr::Device).and_then(|it| self.drives.on_device(host, it));
        let place = drive.map_or(Place::FileSystem, Place::Drive);
        Some(self.part(place, total, tree[total].busy(), hardware::file_call(&tree[total])))
    }
}
