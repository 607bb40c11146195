//! Turns events into traces. It does no I/O and has no clock but the events' own.
//! A span gets a parent on evidence only; work without any becomes a trace of its own.

mod attribution;
mod call_span;
mod correlation_index;
mod cpu_profile;
mod deep_coverage;
mod drive_load;
mod elections;
mod errno;
mod file_io;
mod functions;
mod http;
mod internode;
mod network;
mod open_trace;
mod outbound;
mod pre_filter;
mod process;
mod quotas;
mod reports;
mod request_span;
mod rpc;
mod scheduler;
mod sent;
mod spans;
mod table;
mod task_tree;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod time_budget;
mod timeline;
mod tree;
mod unread;

use std::{collections::BTreeMap, rc::Rc, sync::Arc, time::Duration};

use borehole_model::{
    event::{BlockedCall, DriveLoad, Event, Pid, SamplingDecision, Tick, Total, UnreadSocket},
    hop::Hop,
    loss::Losses,
    server::Server,
    span::{Incomplete, Trace},
    stats::CpuSamples,
    time::{KernelTime, Moment},
};
pub use deep_coverage::DeepCoverage;
pub use errno::routine_errors;
use open_trace::OpenTrace;
pub use pre_filter::PreFilter;
use process::Process;
use quotas::Quotas;
pub use reports::Unanswered;

use crate::tier::Reason;

/// A connection this quiet is forgotten. If it wakes, it is joined like one that was already open.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15 * 60);

pub struct Assembler {
    processes: BTreeMap<Pid, Process>,
    quotas: Rc<Quotas>,
    pre_filter: PreFilter,
    deep_coverage: DeepCoverage,
    lost_before: u64,
    random: fastrand::Rng,
}

impl Assembler {
    pub fn new(seed: u64, losses: Arc<Losses>) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self {
            processes: BTreeMap::new(),
            quotas: Quotas { losses, ..Quotas::default() }.into(),
            pre_filter: PreFilter::default(),
            deep_coverage: DeepCoverage::default(),
            lost_before: 0,
            random,
        }
    }

    pub fn add_server(&mut self, server: Arc<Server>) {
        let mut process = Process::new(server, self.quotas.clone(), self.random.fork());
        process.table.pre_filter = self.pre_filter;
        process.table.deep_coverage = self.deep_coverage;
        self.processes.insert(process.server.pid, process);
    }

    pub fn set_pre_filter(&mut self, pre_filter: PreFilter) {
        self.pre_filter = pre_filter;
        self.processes.values_mut().for_each(|process| process.table.pre_filter = pre_filter);
    }

    pub fn set_deep_coverage(&mut self, coverage: DeepCoverage) {
        self.deep_coverage = coverage;
        self.processes.values_mut().for_each(|process| process.table.deep_coverage = coverage);
    }

    /// The deep tier was switched off at `time`. All that it reported has been fed by `tick`.
    pub fn cut_off(&mut self, time: KernelTime, tick: &Tick) {
        self.processes.values_mut().for_each(|process| process.cut_off(time, tick));
    }

    /// Whether work that a rate has sampled is still going on, so that the deep tier should stay on.
    pub fn has_sampled_work(&mut self, tick: &Tick) -> bool {
        self.processes.values_mut().any(|process| process.has_sampled_work(tick))
    }

    /// The gravest reason to switch the deep tier on that has come up since last time.
    pub fn take_trigger(&mut self, now: KernelTime) -> Option<Reason> {
        self.processes.values_mut().map(|it| it.take_trigger(now)).fold(None, Reason::gravest)
    }

    pub fn blocked_call(&mut self, call: BlockedCall) {
        if let Some(process) = self.processes.get_mut(&call.pid) {
            process.blocked_call(call);
        }
    }

    /// Gives `count` each request of this process that was dropped because no target wants it.
    pub fn count_unwanted(&mut self, pid: Pid, now: Moment, mut count: impl FnMut(&Trace)) {
        let Some(Process { table, server, .. }) = self.processes.get_mut(&pid) else { return };
        for open_trace in table.uncounted.drain(..) {
            spans::traces(*open_trace, server, now, &mut self.random).iter().for_each(&mut count);
        }
    }

    /// Says whether the plain text of a server's TLS is reported, and whether its RPC is.
    pub fn set_reads(&mut self, pid: Pid, tls: bool, rpc: bool) {
        self.processes.entry(pid).and_modify(|it| it.set_reads(tls, rpc));
    }

    pub fn set_waits(&mut self, pid: Pid, are_traced: bool) {
        self.processes.entry(pid).and_modify(|it| it.table.waits.are_traced = are_traced);
    }

    /// The connections whose need to be copied whole has changed, and whether they now have it.
    pub fn changed_copies(&mut self) -> impl Iterator<Item = (u32, bool)> {
        self.processes.values_mut().flat_map(Process::changed_copies)
    }

    pub fn servers(&self) -> impl Iterator<Item = &Arc<Server>> {
        self.processes.values().map(|process| &process.server)
    }

    pub fn has_open_traces(&self) -> bool {
        self.quotas.open_traces.get() > 0
    }

    /// When the oldest open trace began.
    pub fn oldest_open(&self) -> Option<KernelTime> {
        self.processes
            .values()
            .filter_map(|process| Some(process.table.iter().next()?.1.opened))
            .min()
    }

    /// The calls to other processes that began before `time`, in traces that are still open.
    pub fn open_hops(&self, time: KernelTime) -> impl Iterator<Item = Hop> {
        self.processes.values().flat_map(move |process| process.open_hops(time))
    }

    pub fn feed(&mut self, event: Event) {
        self.note_losses(event.lost_before);
        if let Some(process) = self.processes.get_mut(&event.pid) {
            process.feed(event);
        }
    }

    /// The samples of a process's CPU since they were last taken.
    pub fn take_cpu_samples(&mut self, pid: Pid) -> Vec<CpuSamples> {
        self.processes.get_mut(&pid).map(|process| process.cpu.take()).unwrap_or_default()
    }

    /// Adds a trace for a second in which others used the drive of a server.
    pub fn drive_load(&mut self, load: DriveLoad) {
        self.processes.values_mut().for_each(|process| process.drive_load(&load));
    }

    /// Takes the result of a scan of the socket table, in place of the one before.
    pub fn set_unread_sockets(&mut self, sockets: &[UnreadSocket]) {
        self.processes.values_mut().for_each(|process| process.set_unread_sockets(sockets));
    }

    /// Asks for the totals of each unsampled request that has taken `slow` or longer. That is
    /// done on every tick, because the kernel keeps only those of recent requests.
    pub fn fetch_totals(
        &mut self,
        slow: Duration,
        now: KernelTime,
        fetch: impl Fn(SamplingDecision) -> Option<Vec<Total>>,
    ) {
        self.processes.values_mut().for_each(|process| process.fetch_totals(slow, now, &fetch));
    }

    /// A report for each request whose connection has newly been silent for one of `limits`, which
    /// are in rising order, and for each remote call that has been unanswered for as long.
    pub fn stuck(&mut self, tick: &Tick, limits: &[Duration]) -> Vec<Trace> {
        let processes = self.processes.values_mut().filter(|_| !limits.is_empty());
        processes.flat_map(|process| process.stuck(tick, limits, &mut self.random)).collect()
    }

    /// Returns the oldest unanswered requests and remote calls, and how many there are.
    pub fn unanswered(&mut self, tick: &Tick) -> (Vec<Unanswered>, usize) {
        let (mut shown, mut count) = (Vec::new(), 0);
        for process in self.processes.values_mut() {
            let (oldest, all) = process.unanswered(tick, &mut self.random);
            shown.extend(oldest);
            count += all;
        }
        shown.sort_by_key(|request| request.report.origin.began);
        shown.truncate(reports::MAX_SHOWN);
        (shown, count)
    }

    /// Whose events were lost is not known, so every open trace says that it may lack some.
    fn note_losses(&mut self, lost_before: u64) {
        if lost_before > self.lost_before {
            self.lost_before = lost_before;
            let open_traces =
                self.processes.values_mut().flat_map(|process| process.table.iter_mut());
            open_traces
                .for_each(|(_, open_trace)| open_trace.incomplete = Some(Incomplete::EventsLost));
        }
    }

    /// The traces that are complete. Each gets its wall times from this one moment, so a step of
    /// the clock never intervals a span.
    pub fn tick(&mut self, tick: &Tick) -> impl Iterator<Item = Trace> + use<> {
        self.note_losses(tick.lost_before);
        let mut closed = Vec::new();
        for process in self.processes.values_mut() {
            let open_traces = process.due(tick);
            closed.push(traces_of(
                open_traces,
                process.server.clone(),
                tick.now,
                self.random.fork(),
            ));
        }
        closed.into_iter().flatten()
    }

    /// All the traces of a server that will not be heard from again. Unanswered requests are
    /// marked with `reason`.
    pub fn remove_server(&mut self, pid: Pid, reason: Incomplete, now: Moment) -> Vec<Trace> {
        let Some(process) = self.processes.remove(&pid) else { return Vec::new() };
        let server = process.server.clone();
        let open_traces = process.end(reason, now.kernel);
        traces_of(open_traces, server, now, self.random.fork()).collect()
    }
}

/// Each is made when it is asked for, so that it is still in the CPU's cache when it is encoded.
fn traces_of(
    open_traces: Vec<OpenTrace>,
    server: Arc<Server>,
    now: Moment,
    mut random: fastrand::Rng,
) -> impl Iterator<Item = Trace> {
    open_traces
        .into_iter()
        .flat_map(move |open_trace| spans::traces(open_trace, &server, now, &mut random))
}
