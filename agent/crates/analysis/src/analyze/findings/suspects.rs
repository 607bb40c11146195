//! Takes from each request the time that it would not have spent had all been normal, and hands
//! that excess to its source.

use std::collections::BTreeMap;

use borehole_model::stats::duration_step;

use super::{Context, conditions::Condition};
use crate::analyze::{
    Unit, breakdown::Place, detail::Wait, drives::DriveId, hardware, labels::Label,
    request_log::Row, time_set::MILLISECOND,
};

/// A request was held up if its excess is this share of its time, and this long.
const HELD_UP: (f64, f64) = (1.0 / 3.0, MILLISECOND);
/// A source is one of those that held a request up if it has this share of the excess.
const PART: f64 = 0.2;
/// A request that opens this many files and folders does too much, however quickly.
pub const MANY_OPENS: u64 = 3000;
/// A wait for a CPU can lengthen a call, or a pause, by this much.
const PREEMPTION: f64 = 50.0 * MILLISECOND;
/// A server whose CPUs are busy reads a request up to this much later.
const LATE_READ: f64 = 250.0 * MILLISECOND;
/// Among the traces, and among the totals.
const MAX_VICTIMS: usize = 1 << 20;

/// Each label is a host's, unless the variant says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Stall(Label),
    Memory(Label),
    CpuLimit(Label),
    Cpu(Label),
    OpenFiles(Label),
    Pause(Label),
    Queue(Label),
    Election(Label),
    IoLimit(DriveId),
    Drive(DriveId),
    Link([Label; 2]),
    /// These four have an address.
    Peer(Label),
    Service(Label),
    NameServer(Label),
    Client(Label),
    /// It has a function.
    Blocked(Label),
    /// The requests' own work. It has their operation.
    Work(Label),
    Unknown,
}

/// Requests that each lost `excess` nanoseconds.
#[derive(Clone, Copy)]
pub struct Victim<'a> {
    pub row: Row,
    pub excess: f64,
    /// The trace that shows it, if they were not taken from the exact totals.
    pub unit: Option<&'a Unit>,
}

impl Victim<'_> {
    pub fn lost(&self) -> f64 {
        self.excess * self.row.count
    }
}

/// The nanoseconds that they lost in all.
pub fn time_lost(victims: &[Victim]) -> f64 {
    victims.iter().map(Victim::lost).sum()
}

pub type Suspects<'a> = BTreeMap<Source, Vec<Victim<'a>>>;

/// What the traces blame, by operation and by the step of the duration.
type Blame = BTreeMap<(Label, u8), BTreeMap<Source, (f64, u32)>>;

/// The traces of one operation and one step of the duration.
#[derive(Default)]
struct Sample {
    traces: u32,
    held_up: u32,
    /// The shares of their time that those lost, added up.
    shares: f64,
}

impl Sample {
    fn add(&mut self, excess_share: f64) {
        self.traces += 1;
        if excess_share >= HELD_UP.0 {
            (self.held_up, self.shares) = (self.held_up + 1, self.shares + excess_share);
        }
    }

    /// If nearly all of them were held up, so were the like requests that have no trace.
    fn excess_share(&self) -> Option<f64> {
        (self.held_up >= 2 && f64::from(self.held_up) >= 0.75 * f64::from(self.traces))
            .then(|| self.shares / f64::from(self.held_up))
    }
}

pub fn find<'a>(context: &Context<'a>) -> Suspects<'a> {
    let (analysis, mut suspects) = (context.analysis, Suspects::new());
    let (mut blame, mut unseen, mut room) = (Blame::new(), Vec::new(), [MAX_VICTIMS; 2]);
    let mut samples = BTreeMap::<_, Sample>::new();
    let traced = analysis
        .requests()
        .filter(|unit| unit.took as f64 >= HELD_UP.1)
        .map(|unit| (analysis.row_of(unit), Some(unit)));
    let logged = analysis.log.requests().filter(|row| row.is_exact).map(|row| (*row, None));
    for (row, unit) in traced.chain(logged) {
        let (excesses, key) = (
            excesses(context, &row, unit),
            (row.attributes.operation, duration_step(row.took as u64)),
        );
        let all: f64 = excesses.iter().map(|(_, excess)| excess).sum();
        let (is_held_up, room) =
            (all >= HELD_UP.1.max(HELD_UP.0 * row.took), &mut room[usize::from(unit.is_some())]);
        if unit.is_some() {
            let of_server = excesses.iter().filter(|(wait, _)| wait.place != Place::Client);
            samples
                .entry(key)
                .or_default()
                .add(of_server.map(|(_, it)| it).sum::<f64>() / row.took);
        }
        let inferred = samples.get(&key).filter(|_| unit.is_none()).and_then(Sample::excess_share);
        if *room == 0 || !is_held_up && inferred.is_none() {
            continue;
        }
        *room -= 1;
        if let Some(share) = inferred.filter(|_| !is_held_up) {
            let excess = share * (row.took - f64::from(row.client_wait));
            unseen.push(Victim { row, excess, unit });
            continue;
        }
        let mut by_source = BTreeMap::<_, f64>::new();
        for (wait, excess) in excesses {
            *by_source.entry(source_of(context, &row, wait, excess)).or_default() += excess;
        }
        for (source, excess) in by_source.into_iter().filter(|(_, excess)| *excess >= PART * all) {
            let victim = Victim { row, excess, unit };
            let Some(source) = source else {
                unseen.push(victim);
                continue;
            };
            if unit.is_some() && !matches!(source, Source::Client(_)) {
                let (lost, traces) = blame.entry(key).or_default().entry(source).or_default();
                (*lost, *traces) = (*lost + victim.lost(), *traces + 1);
            }
            suspects.entry(source).or_default().push(victim);
        }
    }
    for victim in unseen {
        for (source, share) in sources_of_unseen(context, &blame, &victim) {
            suspects
                .entry(source)
                .or_default()
                .push(Victim { excess: victim.excess * share, ..victim });
        }
    }
    suspects
}

/// Each of a request's waits that was longer than expected, and by how much.
fn excesses(context: &Context, row: &Row, unit: Option<&Unit>) -> Vec<(Wait, f64)> {
    let (usual, bytes) = (context.episodes.usual(row), f64::from(row.bytes));
    let detail = unit.map(|unit| context.analysis.detail(unit));
    let wait = |place, time, allowance: f64| Wait {
        place,
        host: row.attributes.host,
        time,
        allowance: allowance as f32,
    };
    let of_row = [
        wait(Place::Client, row.client_wait, hardware::client(bytes)),
        wait(Place::Unread, row.unread, hardware::QUEUE),
        wait(Place::Unseen, row.took as f32 - row.client_wait - row.unread, 0.0),
    ];
    let waits = detail.map(|it| &it.waits[..]).filter(|waits| !waits.is_empty()).unwrap_or(&of_row);
    let (mut found, mut own_work) = (Vec::new(), 0.0);
    for wait in waits {
        let (time, allowance) = (f64::from(wait.time), f64::from(wait.allowance));
        let expected = match wait.place {
            Place::Unseen | Place::Unexplained => hardware::request(bytes),
            Place::Drive(drive) if let Some(slow) = context.outliers.drives.get(&drive) => {
                allowance.min(time / slow.ratio())
            }
            _ => allowance,
        };
        let expected = match wait.place {
            Place::OnCpu | Place::Client => expected,
            _ => expected.min(usual.unwrap_or(f64::MAX)),
        };
        if matches!(wait.place, Place::OnCpu | Place::Drive(_) | Place::FileSystem) {
            own_work += time.min(expected);
        }
        found.extend((time > expected).then_some((*wait, time - expected)));
    }
    let waited: f64 = found.iter().map(|(_, excess)| excess).sum();
    let too_much = match detail.is_some_and(|detail| detail.opens >= MANY_OPENS) {
        true => row.took - waited,
        false => {
            own_work - hardware::request(bytes).min(usual.map_or(f64::MAX, |usual| 2.0 * usual))
        }
    };
    found.extend((too_much > 0.0).then_some((wait(Place::OnCpu, 0.0, 0.0), too_much)));
    found
}

/// A wait is put down to a limit that held at the time, or else to its own place. Nothing is known
/// of a wait that was not seen.
fn source_of(context: &Context, row: &Row, wait: Wait, excess: f64) -> Option<Source> {
    let host = wait.host;
    let own = match wait.place {
        Place::Drive(drive) => Source::Drive(drive),
        Place::Link(other) => Source::Link([host.min(other), host.max(other)]),
        Place::Peer(address) => Source::Peer(address),
        Place::Service(address) => Source::Service(address),
        Place::NameServer(address) => Source::NameServer(address),
        Place::Client => Source::Client(row.attributes.client),
        Place::Unread if excess < LATE_READ => Source::Cpu(host),
        Place::Unread => Source::Stall(host),
        Place::Queue => Source::Queue(host),
        Place::Election(winner) => Source::Election(winner),
        Place::Paused => Source::Pause(host),
        Place::Throttled => Source::CpuLimit(host),
        Place::CpuWait => Source::Cpu(host),
        Place::OnCpu => Source::Work(row.attributes.operation),
        Place::Blocked(function) => Source::Blocked(function),
        Place::FileSystem | Place::Unexplained => Source::Unknown,
        // A stop is certain enough to come before what other traces say.
        Place::Unseen => {
            return claimant(context, row, wait, excess)
                .filter(|it| matches!(it, Source::Stall(_)));
        }
    };
    claimant(context, row, wait, excess).or(Some(own))
}

/// The first condition that held for much of a wait, and that can cause such a wait.
fn claimant(context: &Context, row: &Row, wait: Wait, excess: f64) -> Option<Source> {
    let callee = match wait.place {
        Place::Link(host) => Some(host),
        Place::Peer(address) => context.host_at(address),
        _ => None,
    };
    // A node of a cluster can be waiting for any other.
    let may_be_anywhere = context.is_cluster
        && callee.is_none()
        && matches!(
            wait.place,
            Place::Unseen | Place::Unexplained | Place::Blocked(_) | Place::Peer(_)
        );
    let held = |it: &&Condition| {
        (it.host == wait.host || Some(it.host) == callee || may_be_anywhere)
            && it.times.overlap(row.times()) >= excess / 2.0
            && can_cause(context, it, row, wait, excess)
    };
    let first = context.conditions.iter().find(held)?;
    // Nodes on one machine are short of CPU together.
    Some(if matches!(first.source, Source::Cpu(_)) {
        Source::Cpu(callee.unwrap_or(wait.host))
    } else {
        first.source
    })
}

fn can_cause(context: &Context, condition: &Condition, row: &Row, wait: Wait, excess: f64) -> bool {
    use Place::*;
    let (place, outliers) = (wait.place, &context.outliers);
    let is_open = matches!(place, Unseen | Unexplained | Peer(_));
    let is_on = |drive| match place {
        Drive(own) => {
            context.analysis.readings.volume_of(drive).is_some_and(|it| it.drives.contains(&own))
        }
        _ => is_open || place == FileSystem,
    };
    match condition.source {
        Source::Stall(_) => true,
        Source::Memory(_) => !matches!(place, Client | Service(_) | NameServer(_) | Throttled),
        Source::CpuLimit(_) => {
            is_open || matches!(place, CpuWait | OnCpu | Unread | Paused | Link(_))
        }
        Source::OpenFiles(_) => place == Unread,
        Source::IoLimit(drive) => is_on(drive),
        Source::Drive(drive) => !matches!(place, Drive(_)) && is_on(drive),
        Source::Cpu(_) => match place {
            CpuWait | Unread => true,
            Link(other)
                if outliers.links.contains(&[wait.host.min(other), wait.host.max(other)]) =>
            {
                false
            }
            Drive(drive) if outliers.drives.contains_key(&drive) || context.is_busy(drive, row) => {
                false
            }
            Client | Throttled | Queue | OnCpu => false,
            // All requests wait for the CPUs alike.
            _ if is_open || matches!(place, Link(_)) => {
                excess
                    <= 10.0 * context.episodes.mean_beside(row)
                        + hardware::request(row.bytes.into())
            }
            _ => {
                excess <= PREEMPTION.min(2.0 * context.episodes.mean_beside(row))
                    && !matches!(place, Blocked(_) | Service(_) | NameServer(_))
            }
        },
        _ => false,
    }
}

/// Time that no probe saw went where it did in traces of the same operation and about the same
/// length. With too few of those, it is put down to a limit that held at the time.
fn sources_of_unseen(context: &Context, blame: &Blame, victim: &Victim) -> Vec<(Source, f64)> {
    let (row, step) = (&victim.row, duration_step(victim.row.took as u64));
    let operation = row.attributes.operation;
    let (mut shares, mut traces) = (BTreeMap::<_, f64>::new(), 0);
    let alike = blame.range((operation, step.saturating_sub(1))..=(operation, step + 1));
    for (source, (lost, count)) in alike.flat_map(|(_, sources)| sources) {
        *shares.entry(*source).or_default() += lost;
        traces += count;
    }
    let unseen =
        Wait { place: Place::Unseen, host: row.attributes.host, time: 0.0, allowance: 0.0 };
    let limit = claimant(context, row, unseen, victim.excess);
    // A limit explains nothing at the times when it did not hold.
    shares.retain(|source, _| {
        let condition = context.conditions.iter().find(|it| it.source == *source);
        matches!(source, Source::Drive(_))
            || condition.is_none_or(|it| it.times.overlap(row.times()) > 0.0)
    });
    let all: f64 = shares.values().sum();
    if all == 0.0 || traces < 3 && limit.is_some() {
        return vec![(limit.unwrap_or(Source::Unknown), 1.0)];
    }
    shares
        .into_iter()
        .map(|(source, lost)| (source, lost / all))
        .filter(|(_, share)| *share >= PART)
        .collect()
}
