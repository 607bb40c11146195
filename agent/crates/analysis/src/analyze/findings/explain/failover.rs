//! Requests that waited while a group of servers elected a new leader.

use borehole_model::humanize::{date_time, duration};
use serde_json::json;

use crate::analyze::{
    findings::{Candidate, Cause, Context, harm::Harm},
    labels::Label,
};

pub fn explain<'a>(context: &Context<'a>, winner: Label, harm: Harm<'a>) -> Option<Candidate<'a>> {
    let analysis = context.analysis;
    let elections = analysis.stalls.elections(harm.times.bounds()?);
    let won = elections.filter(|it| analysis.hosts[it.winner as usize] == winner);
    let [start, end] = won.map(|it| it.times).max_by_key(|[start, end]| end - start)?;
    let name = context.name(winner);
    let claim = format!(
        "The leader failed over to {name}: its group had no leader for {} from {}, so calls were refused and retried.",
        duration(end - start),
        date_time(start)
    );
    let figures = json!({ "election_ns": end - start });
    Some(Candidate::new(Cause::Failover, name, claim, harm).with(figures))
}

/// A server's exit hurts through the election that follows, so the failover comes first and names it.
pub fn name_exits(found: &mut Vec<Candidate>) {
    let exits: Vec<_> = found.extract_if(.., |it| it.cause == Cause::ServerDown).collect();
    for failover in found.iter_mut().filter(|it| it.cause == Cause::Failover) {
        let Some([start, end]) = failover.times.bounds() else { continue };
        // The time of an exit begins with it, and can last to the end of the recording.
        let began = |it: &&Candidate| {
            it.times.bounds().is_some_and(|[exit, _]| exit.abs_diff(start) <= end - start)
        };
        for exit in exits.iter().filter(began) {
            failover.claim += &format!(" {}", exit.claim);
            failover.precede(exit);
        }
    }
    found.extend(exits);
}
