//! One target's choice of traces and spans.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use super::{Filter, Rate, Rule, depth_for, prune::prune};
use crate::{
    capture::{Depth, KernelTime},
    loss::{Loss, Losses},
    protocol::caller::Caller,
    span::{SUMMARY, Span, SpanKind, Trace, key},
    trace_type::{TraceType, TypeSet},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Selection {
    pub types: TypeSet,
    pub rate: Rate,
    pub rules: Vec<Rule>,
    pub keep_slow: Option<Duration>,
    pub keep_errors: bool,
    pub stuck_after: Option<Duration>,
    pub filter: Filter,
    pub application_aware: bool,
    pub follow_caller: bool,
    /// Requests a second that callers may add to the rate.
    pub caller_limit: u32,
}

/// A token bucket on the events' clock. It holds two seconds' worth.
#[derive(Default)]
pub struct Allowance {
    spent: f64,
    at: KernelTime,
}

impl Allowance {
    pub const SECONDS_HELD: u32 = 2;

    fn take(&mut self, per_second: u32, now: KernelTime) -> bool {
        let per_second = f64::from(per_second);
        self.spent = (self.spent - now.since(self.at).as_secs_f64() * per_second).max(0.0);
        self.at = self.at.max(now);
        let allowed = self.spent + 1.0 <= per_second * f64::from(Self::SECONDS_HELD);
        self.spent += if allowed { 1.0 } else { 0.0 };
        allowed
    }
}

impl Selection {
    /// A request that takes this long is kept. One that was reported stuck always follows.
    pub fn slow_threshold(&self) -> Option<Duration> {
        self.keep_slow.into_iter().chain(self.stuck_after).min()
    }

    pub fn follows(&self) -> bool {
        self.application_aware && self.follow_caller
    }

    pub fn wants_detail(&self) -> bool {
        depth_for(self.types) > Depth::Sockets
    }

    fn rule_for(&self, span: &Span) -> Option<Rate> {
        self.rules.iter().find(|rule| rule.matches(&span.name)).map(|rule| rule.rate)
    }

    fn stands_out(&self, trace: &Trace) -> bool {
        // Background work lasts as long as it likes; only a single call of it can be slow.
        let is_timed =
            |span: &&Span| span.kind != SpanKind::Internal || span.trace_type == TraceType::Os;
        let took = |span: &Span| {
            span.attributes.number(key::SLOWEST).unwrap_or(span.end.saturating_sub(span.start))
        };
        let is_slow = |limit: Duration| {
            trace
                .spans
                .iter()
                .filter(is_timed)
                .any(|span| u128::from(took(span)) >= limit.as_nanos())
        };
        self.slow_threshold().is_some_and(is_slow)
            || (self.keep_errors && trace.spans.iter().any(|span| span.failed))
    }

    /// This target's copy of a trace, if it gets one.
    pub fn select(
        &self,
        trace: &Trace,
        allowance: &mut Allowance,
        losses: &Losses,
    ) -> Option<Trace> {
        let (origin, root) =
            (&trace.origin, trace.spans.first().filter(|root| self.filter.passes(root))?);
        if origin.stuck_for.is_some() && origin.stuck_for != self.stuck_after {
            return None;
        }
        let (random, own_rule) = (origin.draw.random(), self.rule_for(root));
        let caller = origin.caller.as_ref().filter(|_| self.application_aware);
        let asked = caller.and_then(|caller| caller.sampled).filter(|_| self.follow_caller);
        let is_unwanted = asked == Some(false) || origin.is_routine;
        let rate = own_rule.unwrap_or(if is_unwanted { Rate::NEVER } else { self.rate });
        let by_rate = rate.keeps(random);
        let whole = origin.stuck_for.is_some() || self.stands_out(trace);
        let mut kept = by_rate || whole;
        let serves_caller =
            root.links.iter().any(|link| link.caller.is_some_and(|(_, asked)| asked));
        if !kept && !origin.is_routine && (asked == Some(true) || serves_caller && self.follows()) {
            // The kernel has a limit too; past that one there is only a summary to give.
            kept = (origin.draw.is_detailed() || !self.wants_detail())
                && allowance.take(self.caller_limit, origin.began);
            losses.add(Loss::CallerCapped, (!kept).into());
        }
        let wanted_by_rule = |span: &Span| self.rule_for(span).map(|rate| rate.keeps(random));
        if !kept && !trace.spans[1..].iter().any(|span| wanted_by_rule(span) == Some(true)) {
            return None;
        }

        let mut copy = trace.clone();
        if !self.wants_detail() {
            copy.spans[0]
                .attributes
                .rewrite(key::INCOMPLETE, |reason| (reason != SUMMARY).then(|| reason.into()));
        }
        let mut sampled = HashSet::new();
        let mut copy = prune(copy, |span| {
            let is_sampled = match span.parent {
                None => kept,
                Some(parent) => {
                    whole || wanted_by_rule(span).unwrap_or_else(|| sampled.contains(&parent))
                }
            };
            sampled.extend(is_sampled.then_some(span.id));
            is_sampled && self.types.contains(span.trace_type)
        })?;
        for span in &mut copy.spans {
            span.links.retain(|link| self.types.contains(link.trace_type));
            for link in span.links.iter_mut().filter(|_| self.application_aware) {
                link.trace = link.caller.map_or(link.trace, |(trace, _)| trace);
            }
        }
        match caller {
            Some(caller) => join(&mut copy, caller, asked == Some(true)),
            // A trace that was kept for another reason, or twice, stands for no known number of others.
            None if by_rate && origin.stuck_for.is_none() => copy.state = rate.trace_state(),
            None => {}
        }
        Some(copy)
    }
}

fn join(trace: &mut Trace, caller: &Caller, as_asked: bool) {
    trace.id = caller.trace;
    // The caller's threshold describes only the traces that the caller chose.
    let members = caller.state.split(',').filter(|member| as_asked || !member.starts_with("ot="));
    trace.state = members.collect::<Vec<_>>().join(",");
    let traced_calls: HashMap<_, _> = trace.origin.traced_calls.iter().copied().collect();
    for span in &mut trace.spans {
        let own = (traced_calls.is_empty() && span.parent.is_none()).then_some(caller.span);
        if let Some(parent) = own.or(traced_calls.get(&span.id).copied()) {
            span.parent = Some(parent);
            span.attributes.remove(key::LINK);
            span.attributes.set(key::LINK, "wire");
        }
    }
}
