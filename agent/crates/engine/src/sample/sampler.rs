//! One target's choice of traces and spans.

use std::{borrow::Cow, time::Duration};

use borehole_common::policy::RANDOM;
use borehole_model::{
    loss::{Loss, Losses},
    profile,
    sampling::{Rate, Rule, is_timed},
    span::{Attr, Caller, Evidence, Incomplete, Span, SpanKind, Trace},
    time::KernelTime,
    trace_type::{Depth, TraceType, TypeSet},
};
use foldhash::{HashMap, HashSet};

use super::{Filter, Network, depth_for, proxies, prune::prune};
use crate::join::{Inherited, ParentContext};

#[derive(Clone, Debug, PartialEq)]
pub struct Sampler {
    pub types: TypeSet,
    pub rate: Rate,
    pub rules: Vec<Rule>,
    pub keep_slow: Option<Duration>,
    pub keep_errors: bool,
    pub stuck_after: Option<Duration>,
    pub filter: Filter,
    pub trusted_proxies: Vec<Network>,
    pub application_aware: bool,
    pub follow_caller: bool,
    /// Requests a second that callers may add to the rate.
    pub caller_limit: u32,
}

/// What a target takes of a trace.
pub struct Sampled {
    pub copy: Option<Trace>,
    pub root: ParentContext,
    /// For each of the trace's calls, in order.
    pub callees: Vec<ParentContext>,
}

/// A token bucket on the events' clock. It holds two seconds' worth.
#[derive(Default)]
pub struct TokenBucket {
    spent: f64,
    at: KernelTime,
}

impl TokenBucket {
    pub const SECONDS_HELD: u32 = 2;

    pub fn take(&mut self, per_second: u32, now: KernelTime) -> bool {
        let per_second = f64::from(per_second);
        self.spent = (self.spent - now.since(self.at).as_secs_f64() * per_second).max(0.0);
        self.at = self.at.max(now);
        let allowed = self.spent + 1.0 <= per_second * f64::from(Self::SECONDS_HELD);
        self.spent += if allowed { 1.0 } else { 0.0 };
        allowed
    }
}

impl Sampler {
    /// A request that takes this long is kept. One that was reported stuck always follows.
    pub fn slow_threshold(&self) -> Option<Duration> {
        self.keep_slow.into_iter().chain(self.stuck_after).min()
    }

    pub fn highest_rate(&self) -> f64 {
        self.rules.iter().map(|rule| rule.rate.share).fold(self.rate.share, f64::max)
    }

    pub fn hold_below(&mut self, ceiling: Rate) {
        let rates = self.rules.iter_mut().map(|rule| &mut rule.rate).chain([&mut self.rate]);
        rates.filter(|rate| rate.share > ceiling.share).for_each(|rate| *rate = ceiling);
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

    /// A span that stands for many calls goes by the slowest of them.
    pub fn is_slow(span: &Span, threshold: Duration) -> bool {
        let length = span.end.saturating_sub(span.start);
        Duration::from_nanos(span.attributes.number(Attr::Slowest).unwrap_or(length)) >= threshold
            && is_timed(&span.name, Some(span.trace_type), span.kind != SpanKind::Internal)
    }

    /// Why a trace is kept at any rate, as [`Attr::KeptFor`] says it.
    fn kept_for(&self, trace: &Trace) -> Option<&'static str> {
        let is_slow = |threshold| trace.spans.iter().any(|span| Self::is_slow(span, threshold));
        let has_failed = || self.keep_errors && trace.spans.iter().any(|span| span.failed);
        let slow = self.slow_threshold().is_some_and(is_slow).then_some("slow");
        slow.or_else(|| has_failed().then_some("error"))
    }

    /// How a trace fares by its own root. It has no parent, unless its caller is to be joined.
    fn by_root(
        &self,
        trace: &Trace,
        stands_out: bool,
        token_bucket: &mut TokenBucket,
        losses: &Losses,
    ) -> ParentContext {
        let origin = &trace.origin;
        let caller = origin.caller.as_ref().filter(|_| self.application_aware);
        // Each process on the way of a remote call samples its own part, so they go by the id that
        // they share. Other requests must go by the kernel's sampling decision, which decided their detail.
        let has_rpc = || trace.spans.iter().any(|span| span.trace_type == TraceType::Rpc);
        let random = match caller.filter(|_| has_rpc()) {
            Some(caller) => u128::from_be_bytes(caller.trace.to_bytes()) as u64 & RANDOM,
            None => origin.sampling.random(),
        };
        let asked = caller.and_then(|caller| caller.sampled).filter(|_| self.follow_caller);
        let is_unwanted = asked == Some(false) || origin.is_routine;
        let usual = if is_unwanted { Rate::NEVER } else { self.rate };
        let rate = self.rule_for(&trace.spans[0]).unwrap_or(usual);
        let mut is_sampled = rate.keeps(random) || stands_out;
        if !is_sampled && !origin.is_routine && asked == Some(true) {
            // The kernel has a limit too; past that one there is only a summary to give.
            is_sampled = (origin.sampling.is_detailed() || !self.wants_detail())
                && token_bucket.take(self.caller_limit, origin.began);
            losses.add(Loss::CallerCapped, (!is_sampled).into());
        }
        // A trace that was kept for another reason, or twice, stands for no known number of others.
        let is_by_rate = rate.keeps(random) && asked != Some(true) && origin.stuck_for.is_none();
        ParentContext {
            trace: caller.map_or(trace.id, |caller| caller.trace),
            parent: caller.filter(|_| origin.traced_calls.is_empty()).map(|caller| caller.span),
            random,
            is_sampled,
            is_whole: stands_out,
            threshold: is_by_rate.then_some(rate.threshold),
        }
    }

    /// How a trace's root is taken, unless nothing of the trace can be.
    fn take(
        &self,
        trace: &Trace,
        inherited: &Inherited,
        stands_out: bool,
        token_bucket: &mut TokenBucket,
        losses: &Losses,
    ) -> Option<ParentContext> {
        let (origin, root) = (&trace.origin, trace.spans.first()?);
        if origin.stuck_for.is_some()
            && (origin.stuck_for != self.stuck_after || profile::is_long_running(&root.name))
        {
            return None;
        }
        let stands_out = origin.stuck_for.is_some() || stands_out;
        let alone = ParentContext {
            trace: trace.id,
            parent: None,
            random: origin.sampling.random(),
            is_sampled: false,
            is_whole: false,
            threshold: None,
        };
        let below = |above: ParentContext| {
            let by_rule = self.rule_for(root).map(|rate| rate.keeps(above.random));
            let is_whole = above.is_whole || stands_out;
            ParentContext {
                is_whole,
                is_sampled: is_whole || by_rule.unwrap_or(above.is_sampled),
                ..above
            }
        };
        match inherited {
            Inherited::Adopted(above) => Some(below(*above)),
            Inherited::Serves(calls) if !calls.is_empty() => {
                Some(below(ParentContext { is_sampled: true, ..alone }))
            }
            _ if !self.filter.passes(root) => None,
            Inherited::Serves(_) => Some(below(alone)),
            Inherited::Declined => stands_out.then(|| below(alone)),
            Inherited::Open => Some(self.by_root(trace, stands_out, token_bucket, losses)),
        }
    }

    /// What this target takes of a trace, if anything. One that is owned needs no copy.
    pub fn select(
        &self,
        trace: Cow<Trace>,
        inherited: Inherited,
        token_bucket: &mut TokenBucket,
        losses: &Losses,
    ) -> Option<Sampled> {
        let trace = proxies::see_through(&self.trusted_proxies, trace);
        let caller = trace.origin.caller.clone().filter(|_| self.application_aware);
        let inherited = if caller.is_some() { Inherited::Open } else { inherited };
        let kept_for = self.kept_for(&trace);
        let root = self.take(&trace, &inherited, kept_for.is_some(), token_bucket, losses)?;
        let wanted_by_rule = |span: &Span| self.rule_for(span).map(|rate| rate.keeps(root.random));
        // What lies below a call is known to its callee alone.
        let may_want_callees = || {
            let wants = |rule: &Rule| rule.method().is_none() && rule.rate.keeps(root.random);
            self.rules.iter().any(wants) && trace.calls().next().is_some()
        };
        if !root.is_sampled
            && !trace.spans[1..].iter().any(|span| wanted_by_rule(span) == Some(true))
            && !may_want_callees()
        {
            return None;
        }
        let calls: Vec<_> = trace.calls().map(|(_, call)| call.id).collect();
        let mut copy = Trace { id: root.trace, ..trace.into_owned() };
        if let Inherited::Serves(calls) = inherited {
            copy.spans[0].links = calls;
        }
        let root_attributes = &mut copy.spans[0].attributes;
        if !self.wants_detail() && root_attributes.incomplete() == Some(Incomplete::Summary) {
            root_attributes.remove(Attr::Incomplete);
        }
        let mut unsampled = HashSet::default();
        let dropped = prune(&mut copy, |span| {
            let is_sampled = match span.parent {
                None => root.is_sampled,
                Some(parent) => {
                    root.is_whole
                        || wanted_by_rule(span).unwrap_or_else(|| !unsampled.contains(&parent))
                }
            };
            if !is_sampled {
                unsampled.insert(span.id);
            }
            is_sampled && self.types.contains(span.trace_type)
        });
        // In a caller's trace, `tracestate` is the caller's, and cannot hold this threshold.
        let own_threshold = root.threshold.filter(|_| caller.is_some());
        if root.threshold != Some(0) {
            for top in copy.spans.iter_mut().filter(|span| span.parent.is_none()) {
                top.attributes.set_some(Attr::KeptFor, kept_for);
                top.attributes.set_some(Attr::Threshold, own_threshold.map(Rate::format_threshold));
            }
        }
        let root = ParentContext { threshold: root.threshold.filter(|_| caller.is_none()), ..root };
        self.attach(&mut copy, &root, caller.as_ref());
        let for_callee = |call| {
            let parent = dropped.nearest_kept(call).or(root.parent);
            ParentContext { parent, is_sampled: !unsampled.contains(&call), ..root }
        };
        let callees = calls.into_iter().map(for_callee).collect();
        Some(Sampled { copy: Some(copy).filter(|copy| !copy.spans.is_empty()), root, callees })
    }

    /// Hangs a pruned copy from what is above it, and drops the links that would lead nowhere.
    fn attach(&self, copy: &mut Trace, root: &ParentContext, caller: Option<&Caller>) {
        copy.state = match caller {
            Some(caller) => {
                // The caller's threshold describes only the traces that the caller chose.
                let as_asked = self.follow_caller && caller.sampled == Some(true);
                let members =
                    caller.state.split(',').filter(|it| as_asked || !it.starts_with("ot="));
                members.collect::<Vec<_>>().join(",")
            }
            None => root.threshold.map(Rate::trace_state).unwrap_or_default(),
        };
        let traced_calls = copy.origin.traced_calls.iter().filter(|_| caller.is_some());
        let traced_calls: HashMap<_, _> = traced_calls.copied().collect();
        for span in &mut copy.spans {
            let above = root.parent.filter(|_| span.parent.is_none());
            if let Some(parent) = above.or(traced_calls.get(&span.id).copied()) {
                span.parent = Some(parent);
                span.attributes.remove(Attr::Evidence);
                span.attributes.set(
                    Attr::Evidence,
                    if caller.is_some() { Evidence::Wire } else { Evidence::Peer },
                );
            }
            let callee = span.hop.filter(|_| span.kind == SpanKind::Client);
            span.links.retain(|link| {
                self.types.contains(link.trace_type)
                    && callee.is_none_or(|hop| self.rate.keeps(hop.key.random()))
            });
        }
    }
}
