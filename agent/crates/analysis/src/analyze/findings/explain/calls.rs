//! Other services, name servers and nodes that requests wait for.

use borehole_model::humanize::duration;

use crate::analyze::findings::{Candidate, Cause, Context, harm::Harm, suspects::Source};

pub fn explain<'a>(context: &Context<'a>, source: Source, harm: Harm<'a>) -> Candidate<'a> {
    let (cause, kind, address) = match source {
        Source::NameServer(address) => (Cause::Dns, "name server", address),
        Source::Peer(address) => (Cause::Dependency, "node", address),
        Source::Service(address) => (Cause::Dependency, "service at", address),
        _ => unreachable!("{source:?} is not called"),
    };
    let (address, each) = (context.name(address), duration(harm.mean_excess() as u64));
    let claim = format!(
        "The {kind} {address}, or the way to it, is slow: a request waits {each} too long for its answers."
    );
    Candidate::new(cause, address, claim, harm)
}
