//! Requests that queue on one key. The evidence is a sleep in a lock, or else idle time that ends
//! when another request on the key does.

use std::collections::BTreeMap;

use borehole_model::span::Attr;

use crate::analyze::{
    Unit,
    findings::{
        Candidate, Cause, Context, Severity,
        harm::Harm,
        suspects::{Source, Suspects, Victim},
    },
    time_set::MILLISECOND,
};

/// A waiter retries within this time of the lock's release.
const HANDOVER: u64 = (600.0 * MILLISECOND) as u64;
/// With fewer waiters than this, and less time lost, two requests have merely met on a key.
const QUEUE: (f64, f64) = (4.0, 2000.0 * MILLISECOND);
const MAX_KEYS: usize = 20;

fn is_a_lock(function: &str) -> bool {
    let function = function.to_lowercase();
    ["lock", "mutex"].iter().any(|word| function.replace("block", "").contains(word))
}

/// Whether `waiter` can have waited for `holder`. The parts of one upload do not exclude each other.
fn is_behind(waiter: &Unit, holder: &Unit) -> bool {
    (waiter.flags.writes() || holder.flags.writes())
        && !(waiter.flags.is_part() || holder.flags.is_part() && holder.flags.writes())
        && (waiter.trace, waiter.node) != (holder.trace, holder.node)
        && holder.start < waiter.end()
        && holder.end() > waiter.start
        && holder.end().abs_diff(waiter.end()) <= HANDOVER
}

pub fn explain<'a>(context: &Context<'a>, idle: &Suspects<'a>, found: &mut Vec<Candidate<'a>>) {
    let analysis = context.analysis;
    let (mut by_key, mut logged) = (BTreeMap::<u32, Vec<(Victim, bool)>>::new(), Vec::new());
    for (source, victims) in idle {
        let is_in_lock =
            matches!(source, Source::Blocked(function) if is_a_lock(&analysis.labels[*function]));
        for victim in victims {
            match victim.unit.map(|unit| unit.object) {
                Some(0) => {}
                Some(object) => by_key.entry(object).or_default().push((*victim, is_in_lock)),
                None => logged.extend(is_in_lock.then_some(*victim)),
            }
        }
    }
    let lost = |victims: &[(Victim, bool)]| victims.iter().map(|(it, _)| it.lost()).sum::<f64>();
    let mut queues: Vec<_> = by_key.into_iter().collect();
    let all: f64 = queues.iter().map(|(_, victims)| lost(victims)).sum();
    queues.sort_by_cached_key(|(_, victims)| -lost(victims) as i64);
    for (object, victims) in queues.into_iter().take(MAX_KEYS) {
        let mut on_key: Vec<_> = analysis.requests().filter(|unit| unit.object == object).collect();
        on_key.sort_by_key(|unit| unit.end());
        let holders_of = |waiter: &'a Unit| {
            let near = &on_key
                [on_key.partition_point(|it| it.end().saturating_add(HANDOVER) < waiter.end())..];
            near.iter().take(1000).copied().filter(move |holder| is_behind(waiter, holder))
        };
        let is_held = |(victim, is_in_lock): &&(Victim<'a>, bool)| {
            *is_in_lock || victim.unit.is_some_and(|it| holders_of(it).next().is_some())
        };
        let held: Vec<_> = victims.iter().filter(is_held).map(|(victim, _)| *victim).collect();
        // The totals have no keys, so they count only for a key that has most of the waiting.
        let has_most = !held.is_empty() && lost(&victims) >= 0.75 * all;
        let harm =
            Harm::of(context, held.into_iter().chain(logged.iter().copied().filter(|_| has_most)));
        let is_a_queue = harm.count >= QUEUE.0 || harm.lost >= QUEUE.1;
        let Some(first) = harm.units.first().copied().filter(|_| harm.is_incident() && is_a_queue)
        else {
            continue;
        };
        let mut reader = analysis.store.reader();
        let tree = reader.tree(first.trace);
        let key = tree[first.node as usize].text(Attr::Key).unwrap_or_default();
        let subject = format!("{}/{key}", &analysis.labels[first.attributes.bucket]);
        let mut claim =
            format!("Requests queue on the key {subject}, while others on that key are at work.");
        let holders = harm.units.iter().take(1000).flat_map(|waiter| holders_of(waiter));
        let for_client = |unit: &&Unit| unit.client_wait >= unit.took as f32 / 2.0;
        let slow_holder = holders.filter(for_client).max_by_key(|unit| unit.took);
        claim.extend(slow_holder.map(|it| {
            format!(
                " Ahead of them, {} waited for its client, {}.",
                context.name(it.attributes.operation),
                context.name(it.attributes.client)
            )
        }));
        let mut queue = Candidate::new(Cause::Lock, subject, claim, harm);
        // What slows the requests on the key also makes them hold it for longer.
        let slows_holders = |it: &&mut Candidate| {
            let slowed = it.harm.units.iter().filter(|unit| unit.object == object).count();
            it.severity > Severity::Info
                && it.cause != Cause::Lock
                && slowed > 0
                && slowed >= on_key.len() / 4
        };
        if let Some(cause) = found.iter_mut().find(slows_holders).filter(|_| slow_holder.is_none())
        {
            queue.claim += &format!(" Those were held up by {}.", cause.subject);
            cause.precede(&queue);
        }
        found.push(queue);
    }
}
