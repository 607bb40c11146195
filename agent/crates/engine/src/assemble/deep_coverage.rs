//! Which work the deep tier has seen whole, and which requests call for it to be switched on.

use std::time::Duration;

use borehole_model::{
    profile::{self, Served},
    time::KernelTime,
};
use borehole_protocol::session::Exchange;

use super::{call_span::Rpc, open_trace::OpenTrace, pre_filter::PreFilter};
use crate::tier::Reason;

/// Work that has been silent this long after its request's end is taken to be over.
const QUIET: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, PartialEq)]
pub struct DeepCoverage {
    /// Since when the deep tier has been on, if it is.
    pub since: Option<KernelTime>,
    /// It is on only part of the time, so it has missed the start of many goroutines.
    pub is_intermittent: bool,
}

impl Default for DeepCoverage {
    fn default() -> Self {
        Self { since: Some(KernelTime(0)), is_intermittent: false }
    }
}

impl DeepCoverage {
    pub(super) fn covers(self, time: KernelTime) -> bool {
        self.since.is_some_and(|since| since <= time)
    }
}

/// Whether more of a trace's work is to be expected. `waits` says that one of its calls is in flight.
pub(super) fn is_active(open_trace: &OpenTrace, waits: bool, now: KernelTime) -> bool {
    let is_unanswered = open_trace.is_served() && open_trace.ended().is_none();
    is_unanswered
        || waits
        || open_trace.has_open_calls()
        || now.since(open_trace.last_activity) < QUIET
}

fn trigger_of_call(rpc: &Rpc, wanted: PreFilter) -> Option<Reason> {
    let outcome = rpc.outcome.as_ref().filter(|_| rpc.is_for_client())?;
    let is_slow = wanted.slow.is_some_and(|slow| outcome.end.since(rpc.call.start) >= slow);
    let failure = (wanted.errors && outcome.reply.is_fault).then_some(Reason::Failure);
    let is_asked_for = rpc.call.command.caller.as_ref().is_some_and(|it| it.sampled == Some(true));
    let caller = (wanted.callers && is_asked_for).then_some(Reason::Caller);
    is_slow.then_some(Reason::SlowRequest).or(failure).or(caller)
}

/// The reason that a finished request or call gives to switch the deep tier on, if any.
pub(super) fn trigger_of(open_trace: &OpenTrace, wanted: PreFilter) -> Option<Reason> {
    let Some(exchange) = open_trace.exchange() else {
        return trigger_of_call(open_trace.rpc()?, wanted);
    };
    // A client that is slow, or that leaves, says nothing about the server.
    let took = exchange.end.since(open_trace.began());
    let own_time = took.saturating_sub(Duration::from_nanos(exchange.client_wait));
    let status = exchange.response.as_ref().map_or(0, |response| response.status);
    let is_asked_for = exchange.caller.as_ref().is_some_and(|it| it.sampled == Some(true));
    match () {
        _ if wanted.slow.is_some_and(|slow| own_time >= slow) && can_be_slow(exchange) => {
            Some(Reason::SlowRequest)
        }
        _ if wanted.errors && status >= 500 => Some(Reason::Failure),
        _ if is_asked_for && open_trace.sampling.is_detailed() => Some(Reason::Caller),
        _ => None,
    }
}

/// Whether the server has had this whole request for `slow`, and has not begun to answer.
pub(super) fn is_overdue(exchange: &Exchange, silent_for: Duration, slow: Duration) -> bool {
    silent_for >= slow
        && exchange.request_is_whole
        && exchange.response.is_none()
        && can_be_slow(exchange)
}

/// Subscriptions, profiles and speed tests take as long as their clients like.
fn can_be_slow(exchange: &Exchange) -> bool {
    let Exchange { request, .. } = exchange;
    let served = Served {
        method: request.method,
        path: &request.route,
        port: 0,
        s3_port: None,
        server: None,
        is_anonymous: request.access_key.is_none(),
    };
    let mut routes = profile::all().iter().filter_map(|profile| profile.routes.find(served));
    !profile::is_long_running(request.operation)
        && !routes.any(|route| profile::is_long_running(&route.name))
}
