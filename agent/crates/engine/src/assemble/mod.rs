//! Turns events into traces. It does no I/O and has no clock but the events' own.
//! A span gets a parent on evidence only; work without any becomes a trace of its own.

mod blocks;
mod budget;
mod call_span;
mod calls;
mod clues;
mod connection_facts;
mod connections;
mod dialled;
mod draft;
mod drive_load;
mod drives;
mod errno;
mod evidence;
mod functions;
mod grid;
mod in_flight;
mod interest;
mod lineage;
mod network;
mod outgoing;
mod process;
mod requests;
mod slow;
mod spans;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod time_budget;
mod timeline;
mod tree;
mod unread;
mod waits;
mod work;

use std::{collections::BTreeMap, sync::Arc};

use borehole_model::span::Incomplete;
use borehole_model::{
    event::{Body, Event, Pid, SocketAction, Tick},
    hop::Hop,
    loss::Losses,
    server::Server,
    span::Trace,
    time::{KernelTime, Moment},
};
use budget::Budget;
use draft::Draft;
pub use errno::routine_errors;
pub use in_flight::Unanswered;
pub use interest::Interest;
use process::Process;

pub struct Assembler {
    processes: BTreeMap<Pid, Process>,
    budget: Budget,
    interest: Interest,
    lost_before: u64,
    random: fastrand::Rng,
}

impl Assembler {
    pub fn new(seed: u64, losses: Arc<Losses>) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self {
            processes: BTreeMap::new(),
            budget: Budget::new(losses),
            interest: Interest::default(),
            lost_before: 0,
            random,
        }
    }

    pub fn add_server(&mut self, server: Arc<Server>) {
        self.processes.insert(server.pid, Process::new(server, self.interest, self.random.fork()));
    }

    pub fn set_interest(&mut self, interest: Interest) {
        self.interest = interest;
        self.processes.values_mut().for_each(|process| process.interest = interest);
    }

    /// Says whether the plain text of a server's TLS is reported, and whether its RPC is.
    pub fn set_reads(&mut self, pid: Pid, tls: bool, rpc: bool) {
        self.processes.entry(pid).and_modify(|it| (it.reads_tls, it.reads_rpc) = (tls, rpc));
    }

    pub fn set_waits(&mut self, pid: Pid, are_traced: bool) {
        self.processes.entry(pid).and_modify(|it| it.waits.are_traced = are_traced);
    }

    /// The connections whose need to be copied whole has changed, and whether they now have it.
    pub fn changed_copies(&mut self) -> impl Iterator<Item = (u32, bool)> {
        self.processes.values_mut().flat_map(|process| process.channels.changed_copies.drain())
    }

    pub fn servers(&self) -> impl Iterator<Item = &Arc<Server>> {
        self.processes.values().map(|process| &process.server)
    }

    pub fn has_open_traces(&self) -> bool {
        self.budget.drafts > 0
    }

    /// When the oldest open trace began.
    pub fn oldest_open(&self) -> Option<KernelTime> {
        self.processes
            .values()
            .filter_map(|process| Some(process.drafts.first_key_value()?.1.opened))
            .min()
    }

    /// The calls to other processes that began before `time`, in traces that are still open.
    pub fn open_hops(&self, time: KernelTime) -> impl Iterator<Item = Hop> {
        self.processes.values().flat_map(move |process| process.open_hops(time))
    }

    pub fn feed(&mut self, event: Event) {
        self.note_losses(event.lost_before);
        let Some(process) = self.processes.get_mut(&event.pid) else { return };
        let (time, budget) = (event.time, &mut self.budget);
        if let Body::Socket(call) = &event.body
            && call.action == SocketAction::Closed
        {
            process.accept_waits.remove(&call.connection);
        }
        match event.body {
            Body::Socket(call) if process.rpc_traffic(&call, time, budget) => {}
            Body::Socket(call) if call.dialled => _ = process.dialled_traffic(&call, time, budget),
            Body::Content(content) => process.journals.note(&content, &budget.losses),
            Body::Socket(call) => process.socket_call(&call, time, event.lost_before, budget),
            Body::File(call) => process.file_call(call, time, budget),
            Body::Spawn(spawn) => process.spawn(&spawn, time, budget),
            Body::Function(call) => _ = process.function_call(&call, time, budget),
            Body::Block(request) => process.block_request(request, time, budget),
            Body::Schedule(schedule) => process.schedule(schedule, time, budget),
            Body::Pause(start) => _ = process.pause([start, time], budget),
            Body::Network(step) => _ = process.network_step(&step, time, budget),
        }
    }

    /// Whose events were lost is not known, so every open trace says that it may lack some.
    fn note_losses(&mut self, lost_before: u64) {
        if lost_before > self.lost_before {
            self.lost_before = lost_before;
            let drafts =
                self.processes.values_mut().flat_map(|process| process.drafts.values_mut());
            drafts.for_each(|draft| draft.incomplete = Some(Incomplete::EventsLost));
        }
    }

    /// The traces that are complete. Each gets its wall times from this one moment, so a step of
    /// the clock never stretches a span.
    pub fn tick(&mut self, tick: &Tick) -> impl Iterator<Item = Trace> + use<> {
        self.note_losses(tick.lost_before);
        let mut closed = Vec::new();
        for (pid, process) in &mut self.processes {
            let in_flight = tick.in_flight.iter().filter(|call| call.pid == *pid);
            let drafts = process.due(tick.now.kernel, in_flight, &mut self.budget);
            closed.push(traces_of(drafts, process.server.clone(), tick.now, self.random.fork()));
        }
        closed.into_iter().flatten()
    }

    /// All the traces of a server that will not be heard from again. Unanswered requests are
    /// marked with `reason`.
    pub fn remove_server(&mut self, pid: Pid, reason: Incomplete, now: Moment) -> Vec<Trace> {
        let Some(process) = self.processes.remove(&pid) else { return Vec::new() };
        let server = process.server.clone();
        let drafts = process.end(reason, now.kernel, &mut self.budget);
        traces_of(drafts, server, now, self.random.fork()).collect()
    }
}

/// Each is made when it is asked for, so that it is still in the CPU's cache when it is encoded.
fn traces_of(
    drafts: Vec<Draft>,
    server: Arc<Server>,
    now: Moment,
    mut random: fastrand::Rng,
) -> impl Iterator<Item = Trace> {
    drafts.into_iter().flat_map(move |draft| spans::traces(draft, &server, now, &mut random))
}
