//! What the kernel has to keep so that every target can have what it wants.

use borehole_common::policy::{METHOD_LETTERS, Policy};
use borehole_model::{
    profile,
    sampling::{Rate, slow_call},
    trace_type::{Depth, TraceType, TypeSet},
};

use super::{Sampler, TokenBucket};
use crate::assemble::{PreFilter, routine_errors};

pub fn depth_for(types: TypeSet) -> Depth {
    let depth_of = |wanted| match wanted {
        TraceType::Disk => Depth::Drives,
        _ if matches!(wanted, TraceType::Os | TraceType::Network)
            || profile::layer_types().contains(wanted) =>
        {
            Depth::Files
        }
        _ => Depth::Sockets,
    };
    types.iter().map(depth_of).max().unwrap_or(Depth::Sockets)
}

/// New requests are sampled for the `current` samplers. Those in flight may still need what
/// `earlier` ones wanted of slow and failed calls.
pub fn kernel_policy(current: &[&Sampler], earlier: &[&Sampler], salt: u64) -> Policy {
    let current = || current.iter().filter(|sampler| sampler.wants_detail());
    let all = || current().chain(earlier.iter().filter(|sampler| sampler.wants_detail()));
    let widest = |applies: &dyn Fn(Option<&str>) -> bool| {
        let rules =
            current().flat_map(|sampler| &sampler.rules).filter(|rule| applies(rule.method()));
        let rates = current().map(|sampler| sampler.rate).chain(rules.map(|rule| rule.rate));
        rates.map(|rate| rate.threshold).min().unwrap_or(Rate::NEVER.threshold)
    };
    let slow = all().filter_map(|sampler| sampler.slow_threshold()).min();
    let followers = current().filter(|sampler| sampler.follows());
    Policy {
        by_method: METHOD_LETTERS.map(|letter| {
            widest(&|method| method.is_none_or(|method| method.as_bytes()[0] == letter))
        }),
        unknown_method: widest(&|_| true),
        background: widest(&|method| method.is_none()),
        salt,
        hop_path: 0,
        times_drives: 0,
        slow_call: slow.map_or(0, |slow| (slow_call(slow).as_nanos() as u64).max(1)),
        routine_errors: if all().any(|sampler| sampler.keep_errors) { routine_errors() } else { 0 },
        // All that the agent's own bucket can let through in a second, and the kernel's are longer.
        caller_limit: followers
            .map(|sampler| {
                u64::from(sampler.caller_limit) * u64::from(TokenBucket::SECONDS_HELD + 2)
            })
            .max()
            .unwrap_or(0),
    }
}

/// The same for the agent, which also serves the targets that want no detail.
pub fn pre_filter(all: &[&Sampler]) -> PreFilter {
    let rules = all.iter().flat_map(|sampler| &sampler.rules).map(|rule| rule.rate);
    let rates = all.iter().map(|sampler| sampler.rate).chain(rules);
    PreFilter {
        threshold: rates.map(|rate| rate.threshold).min().unwrap_or(Rate::NEVER.threshold),
        slow: all.iter().filter_map(|sampler| sampler.slow_threshold()).min(),
        errors: all.iter().any(|sampler| sampler.keep_errors),
        callers: all.iter().any(|sampler| sampler.follows()),
        hops: false,
        counts: false,
    }
}
