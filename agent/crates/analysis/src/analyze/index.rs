//! One pass over all traces, which leaves a small record of each request, and sums for the rest.

use std::{hash::BuildHasher, sync::Arc};

use borehole_model::{
    profile::{self, CLIENT_CLOSED_REQUEST},
    span::{Attr, Incomplete, name},
    stats::{Resources, prefix_of, size_step},
    time::SECOND,
    trace_type::TraceType::{self, Disk, Object, Os, Rpc, S3},
    usage::{Tenants, Usage},
};

use super::{
    activity::{Activity, Cause},
    breakdown::{Breakdown, Place},
    detail::Detail,
    drives::{DriveId, Drives},
    estimate::Estimate,
    hosts,
    labels::{Label, Labels},
    links::Links,
    load::{Extent, FileFacts, Loaded},
    loads::Loads,
    mean::Mean,
    readings::Readings,
    request_log::{Attributes, Class, RequestLog, Row},
    stalls::Stalls,
    store::{Span, Store, TraceIndex},
    tree::Tree,
    usage::DriveUsage,
    weights::Sampling,
};

/// Remote calls that the servers make for themselves.
const BACKGROUND_CALLS: [&str; 3] = [name::ELECTION, name::RECONSTRUCTION, name::REPLICATION];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Work that a client of the store waited for.
    Request,
    /// An administrator's or a monitor's request.
    Service,
    /// A subscription, or another request that lasts for as long as its client likes.
    LongRunning,
    Background,
    /// A call that the deep tier saw without its request, or without its start.
    Unattributed,
    /// The report of a request that made no progress. The request has a unit of its own.
    Stuck,
}

/// A request, or a piece of work that none caused. Times are in nanoseconds.
pub struct Unit {
    pub trace: TraceIndex,
    /// Its span's place in the trace's tree.
    pub node: u32,
    pub start: u64,
    pub took: u64,
    /// Units that are alike share these.
    pub attributes: Arc<Attributes>,
    /// The parts of its time in which it waited for its client, and lay unread.
    pub client_wait: f32,
    unread: f32,
    /// A hash of its bucket and key, or 0.
    pub object: u32,
    /// Its place in the analysis's `details`.
    detail: u32,
    pub bytes: f32,
    /// How many like it there were, for this one that was kept.
    pub weight: f32,
    /// The drive that has most of its critical path.
    pub drive: Option<DriveId>,
    pub role: Role,
    pub flags: Flags,
}

#[derive(Clone, Copy)]
pub struct Flags(u8);

impl Flags {
    const HTTP: u8 = 1;
    const WRITES: u8 = 2;
    const PART: u8 = 4;
    const INCOMPLETE: u8 = 8;

    fn of(span: &Span) -> Self {
        let method = span.text(Attr::Method);
        let flags = [
            (Self::HTTP, method.is_some()),
            (Self::WRITES, matches!(method, Some("PUT" | "POST" | "DELETE"))),
            (Self::PART, span.number(Attr::PartNumber).is_some()),
            (Self::INCOMPLETE, span.text(Attr::Incomplete).is_some()),
        ];
        Self(flags.into_iter().filter(|(_, holds)| *holds).map(|(flag, _)| flag).sum())
    }

    pub fn writes(self) -> bool {
        self.0 & Self::WRITES != 0
    }

    /// It moves one part of a multipart object.
    pub fn is_part(self) -> bool {
        self.0 & Self::PART != 0
    }

    pub fn is_incomplete(self) -> bool {
        self.0 & Self::INCOMPLETE != 0
    }
}

// There can be many millions.
const _: () = assert!(size_of::<Unit>() <= 64);

/// How many units these kept ones stand for.
pub fn count_of<'a>(units: impl IntoIterator<Item = &'a Unit>) -> Estimate {
    units.into_iter().map(|unit| Estimate::of(1, unit.weight)).sum()
}

impl Unit {
    pub fn end(&self) -> u64 {
        self.start + self.took
    }

    pub fn is_served(&self) -> bool {
        matches!(self.role, Role::Request | Role::Service)
    }

    pub fn class(&self) -> Class {
        self.attributes.class()
    }
}

#[derive(Clone, Copy, Default)]
pub struct CallsPerRequest {
    pub file_calls: Mean,
    pub syncs: Mean,
}

pub struct Analysis {
    pub store: Store,
    pub files: Vec<FileFacts>,
    pub(super) sampling: Sampling,
    pub extent: Extent,
    pub labels: Labels,
    /// In order of their starts.
    pub units: Vec<Unit>,
    pub(super) log: RequestLog,
    pub(super) readings: Readings,
    pub drives: Drives,
    pub links: Links,
    pub loads: Loads,
    pub stalls: Stalls,
    /// The first is shared by all units of which there is nothing to say.
    details: Vec<Detail>,
    attribute_sets: foldhash::HashSet<Arc<Attributes>>,
    pub activity: Activity,
    /// By operation, from whole traces.
    pub(super) calls: foldhash::HashMap<Label, CallsPerRequest>,
    pub(super) drive_usage: DriveUsage,
    pub tenants: Tenants,
    /// The host of each resource.
    pub hosts: Vec<Label>,
    pub spans: u64,
    pub traces: u64,
    pub cut_traces: u64,
    /// Requests that were kept because their callers had sampled them.
    pub(super) followed: u64,
}

impl Analysis {
    pub fn new(
        Loaded { mut store, files, extent, stalls, stats, window, lifetimes }: Loaded,
    ) -> Self {
        let (traces, mut labels, mut drives) = (store.merge(), stats.labels, Drives::new());
        let hosts: Vec<_> =
            hosts::names(&store.resources, &lifetimes).iter().map(|name| labels.of(name)).collect();
        let on_host = |(resource, mut row): (u32, Row)| {
            row.attributes.host = hosts[resource as usize];
            row
        };
        let exact: Vec<_> = stats.rows.into_iter().map(on_host).collect();
        let readings = Readings::new(stats.readings, &hosts, &mut drives);
        stalls
            .blocked_paths()
            .for_each(|(resource, path)| drives.learn_path(hosts[resource as usize], path));
        let mut analysis = Self {
            readings: Readings { are_dropped: stats.is_dropped, ..readings },
            hosts,
            store: Store::default(),
            sampling: Sampling::new(&files),
            files,
            extent,
            labels,
            // Growing would hold two copies at once.
            units: Vec::with_capacity(traces.len()),
            log: RequestLog::default(),
            drives,
            links: Links::default(),
            loads: Loads::default(),
            stalls,
            details: vec![Detail::default()],
            attribute_sets: Default::default(),
            activity: Activity::new(extent.start, extent.end),
            calls: Default::default(),
            drive_usage: DriveUsage::default(),
            tenants: stats.tenants,
            spans: 0,
            traces: 0,
            cut_traces: 0,
            followed: 0,
        };
        analysis.cut_traces = store.visit(&traces, &mut |trace, tree: &Tree| {
            if tree.0.iter().any(|node| window.overlaps([node.span.start, node.span.end()])) {
                analysis.add(trace, tree);
            }
        });
        drop(traces);
        analysis.units.sort_unstable_by_key(|unit| (unit.start, unit.trace, unit.node));
        analysis.readings.adopt_drives(&mut analysis.drives);
        Self { store, log: analysis.request_log(exact), ..analysis }
    }

    fn request_log(&self, exact: Vec<Row>) -> RequestLog {
        let counted: foldhash::HashSet<_> = exact.iter().map(|row| row.attributes.host).collect();
        let others = self.units.iter().filter(|unit| {
            unit.is_served()
                && (unit.flags.0 & Flags::HTTP == 0 || !counted.contains(&unit.attributes.host))
        });
        RequestLog::new(
            exact,
            others.map(|unit| self.row_of(unit)),
            self.extent.end - self.extent.start,
        )
    }

    /// The requests that one kept request stands for.
    pub(super) fn row_of(&self, unit: &Unit) -> Row {
        let bytes = (f64::from(unit.bytes) * f64::from(unit.weight)) as u64;
        let (request_bytes, response_bytes) =
            if unit.flags.writes() { (bytes, 0) } else { (0, bytes) };
        Row {
            request_bytes,
            response_bytes,
            attributes: *unit.attributes,
            end: unit.end(),
            count: unit.weight.into(),
            kept: 1,
            took: unit.took as f64,
            client_wait: unit.client_wait,
            unread: unit.unread,
            bytes: unit.bytes,
            is_service: unit.role == Role::Service,
            ..Row::default()
        }
    }

    pub fn has(&self, trace_type: TraceType) -> bool {
        self.extent.types.contains(trace_type)
    }

    /// Whether it has neither a span nor any statistics.
    pub fn is_empty(&self) -> bool {
        self.extent.end == 0
    }

    /// Those whose servers were running in the last seconds.
    pub fn running_hosts(&self) -> impl Iterator<Item = &str> {
        let is_recent =
            |it: &Resources| !it.has_exited && it.end_unix_ns + 6 * SECOND >= self.extent.end;
        let running =
            self.readings.servers.iter().filter(move |(_, all)| all.last().is_some_and(is_recent));
        running.map(|(host, _)| &self.labels[*host])
    }

    pub fn requests(&self) -> impl Iterator<Item = &Unit> {
        self.units.iter().filter(|unit| unit.role == Role::Request)
    }

    pub(super) fn detail(&self, unit: &Unit) -> &Detail {
        &self.details[unit.detail as usize]
    }

    fn add(&mut self, trace: TraceIndex, tree: &Tree) {
        (self.spans, self.traces) = (self.spans + tree.0.len() as u64, self.traces + 1);
        self.loads.add(tree, &self.hosts, &mut self.labels);
        self.drives.learn(tree, &self.hosts);
        let (drives, weights) =
            (self.drives.of_spans(tree, &self.hosts), self.sampling.weights(tree));
        self.links.add(tree, &self.hosts, &weights);
        self.links.add_failures(trace, tree, &mut self.labels);
        let (mut role, mut root) = (Role::Request, 0);
        for (index, node) in tree.0.iter().enumerate() {
            // Below an application's spans or an FTP command's, a request is a unit too.
            if node.parent.is_none() || node.span.is(S3) {
                (role, root) = (self.role_of(&node.span), index);
                let unit = self.unit(trace, tree, index, role, &drives, weights[index].of_span);
                self.followed += u64::from(self.sampling.followed(&node.span));
                self.count_calls(&unit, tree);
                self.units.push(unit);
            }
            // A block request is part of the call that queued it.
            let is_call = node.span.is(Os)
                || node.span.is(Disk) && node.parent.is_none_or(|parent| !tree[parent].is(Os));
            if is_call
                && role != Role::Stuck
                && !node.span.is_total()
                && !self.is_reported_again(&node.span)
            {
                let (call, weight) = (&node.span, weights[index]);
                let host = self.hosts[call.resource as usize];
                let cause =
                    (role == Role::Background).then(|| Cause::of(&tree[root], &mut self.labels));
                let mean_weight = weight.of_call(call.busy() / call.count(), call.failed);
                // A runtime's own reads, as of its classes and its cgroup, compete for no drive.
                if cause.is_none() || drives[index].is_some() || call.is(Disk) {
                    self.activity.add(host, call, mean_weight, cause);
                }
                if let Some(drive) = drives[index] {
                    let devices = tree.children(index).filter_map(|it| tree[it].text(Attr::Device));
                    devices.for_each(|device| self.drives[drive].note_device(device));
                    self.drives[drive].add(call, weight, (trace, root as u32), cause);
                    let usage = Usage::of_calls(call.count(), call.busy(), mean_weight);
                    let is_for_a_node = tree[root].served && tree[root].is(TraceType::Internal);
                    self.units
                        .last()
                        .inspect(|unit| self.drive_usage.add(unit, is_for_a_node, usage));
                }
            }
        }
    }

    fn count_calls(&mut self, unit: &Unit, tree: &Tree) {
        if unit.role == Role::Request && self.has(Os) && !unit.flags.is_incomplete() {
            let calls = tree.from(unit.node as usize).map(|at| &tree[at]).filter(|it| it.is(Os));
            let syncs: u64 =
                calls.clone().filter(|it| it.name.contains("sync")).map(Span::count).sum();
            let means = self.calls.entry(unit.attributes.operation).or_default();
            means.file_calls.add(
                calls.map(Span::count).sum::<u64>() as f64,
                unit.weight.into(),
                1.0,
            );
            means.syncs.add(syncs as f64, unit.weight.into(), 1.0);
        }
    }

    fn is_reported_again(&self, call: &Span) -> bool {
        call.is_marked(Incomplete::Stuck)
            && call
                .text(Attr::FilePath)
                .is_some_and(|path| self.stalls.returns(call.resource, call.end(), path))
    }

    fn role_of(&self, span: &Span) -> Role {
        match span.trace_type() {
            Some(Os) if span.is_marked(Incomplete::Stuck) => Role::Unattributed,
            _ if span.is_marked(Incomplete::ParentUnseen) => Role::Unattributed,
            _ if span.is_marked(Incomplete::Stuck) => Role::Stuck,
            _ if span.served && profile::stays_open(span.name, span.number(Attr::Status)) => {
                Role::LongRunning
            }
            None | Some(S3) => Role::Request,
            Some(Rpc) if span.is_marked(Incomplete::Encrypted) => Role::Service,
            Some(Rpc) if BACKGROUND_CALLS.contains(&span.name) => Role::Background,
            Some(Rpc) if !span.outgoing => Role::Request,
            _ if span.served => Role::Service,
            // The nearest thing to a request, when those were not recorded.
            Some(Object) if !self.extent.has_served => Role::Request,
            _ => Role::Background,
        }
    }

    fn unit(
        &mut self,
        trace: TraceIndex,
        tree: &Tree,
        top: usize,
        role: Role,
        drive_of: &[Option<DriveId>],
        weight: f32,
    ) -> Unit {
        let span = &tree[top];
        let (hosts, drives, stalls) = (&self.hosts[..], &self.drives, &self.stalls);
        let breakdown = Breakdown { tree, hosts, drives, drive_of, stalls };
        let can_be_judged = matches!(role, Role::Request | Role::Stuck);
        let is_judged = can_be_judged && Detail::is_worth_having(tree, top);
        let parts = if is_judged || tree.0.len() > 1 { breakdown.of(top) } else { Vec::new() };
        let detail = Detail::new(tree, top, &parts, &mut self.labels);
        let on_drives = detail.waits.iter().filter_map(|wait| match wait.place {
            Place::Drive(drive) => Some((drive, wait.time)),
            _ => None,
        });
        for (drive, time) in on_drives.clone().filter(|_| role == Role::Request) {
            self.drives[drive].awaited += f64::from(time) * f64::from(weight);
        }
        let drive = on_drives.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(drive, _)| drive);
        let [client_wait, unread] = match () {
            _ if is_judged => [Place::Client, Place::Unread].map(|place| detail.time_in(place)),
            _ if can_be_judged => Detail::waits_of_span(span),
            _ => [0.0; 2],
        };
        let place = if is_judged { self.details.len() as u32 } else { 0 };
        self.details.extend(is_judged.then_some(detail));

        let (bucket, key) = (span.text(Attr::Bucket), span.text(Attr::Key));
        // The work of a remote call is elsewhere, so its time would pass for waiting on a key.
        let has_calls = tree.from(top).any(|index| tree[index].is(Rpc));
        let hash =
            |key| foldhash::quality::FixedState::default().hash_one((bucket, key)) as u32 | 1;
        let (labels, bytes, status) =
            (&mut self.labels, span.bytes_moved(), span.number(Attr::Status));
        let mut label = |text: Option<&str>| text.map_or(Label::NONE, |text| labels.of(text));
        let [operation, bucket, client, user] =
            [Some(span.name), bucket, span.text(Attr::ClientAddress), span.text(Attr::User)]
                .map(&mut label);
        let prefix = key.or(span.text(Attr::Prefix)).map(prefix_of);
        let user_agent = labels.of_user_agent(span.text(Attr::UserAgent).unwrap_or_default());
        let [prefix, error] =
            [prefix, span.text(Attr::Error)].map(|text| labels.of_detail(text.unwrap_or_default()));
        // Not every stored recording marks a 499 as failed.
        let gave_up = role == Role::Request && status == Some(CLIENT_CLOSED_REQUEST.into());
        let attributes = Attributes {
            operation,
            host: self.hosts[span.resource as usize],
            bucket,
            prefix,
            user,
            client,
            user_agent,
            error,
            status: status.and_then(|status| status.try_into().ok()).unwrap_or(0),
            size: size_step(bytes as u64),
            failed: span.failed || gave_up,
        };
        let shared = self.attribute_sets.get(&attributes).cloned().unwrap_or_else(|| {
            let new = Arc::new(attributes);
            self.attribute_sets.insert(new.clone());
            new
        });
        Unit {
            trace,
            node: top as u32,
            start: span.start,
            took: span.took,
            attributes: shared,
            client_wait,
            unread,
            object: key.filter(|_| !has_calls).map_or(0, hash),
            detail: place,
            bytes: bytes as f32,
            weight,
            drive,
            role,
            flags: Flags::of(span),
        }
    }
}
