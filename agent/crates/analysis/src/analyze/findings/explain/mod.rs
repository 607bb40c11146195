//! Puts each suspect into words, after asking who held its resource. There is a module for each
//! kind of resource. None of them decides what is slow.

mod calls;
mod cpu;
mod drive_faults;
mod drive_users;
mod drives;
mod errors;
mod failover;
mod hangs;
mod locks;
mod network;
mod server;
mod work;

use super::{
    Candidate, Context,
    harm::Harm,
    suspects::{Source, Suspects, Victim},
};

/// Returns the findings, and the victims that none of them explains.
pub fn all<'a>(
    context: &Context<'a>,
    mut suspects: Suspects<'a>,
) -> (Vec<Candidate<'a>>, Vec<Victim<'a>>) {
    let mut take = |is_wanted: fn(&Source) -> bool| -> Suspects<'a> {
        suspects.extract_if(.., |source, _| is_wanted(source)).collect()
    };
    let on_drives = take(|it| matches!(it, Source::Drive(_) | Source::IoLimit(_)));
    let on_links = take(|it| matches!(it, Source::Link(_)));
    let of_clients = take(|it| matches!(it, Source::Client(_)));
    let idle = take(|it| matches!(it, Source::Blocked(_) | Source::Unknown));
    let mut found = drives::explain(context, &on_drives);
    found.extend(network::links(context, &on_links));
    found.extend(network::clients(context, &of_clients));
    found.extend(cpu::short_of_cpu(context, &suspects));
    for (source, victims) in &suspects {
        let harm = Harm::of(context, victims.iter().copied());
        match *source {
            Source::Work(operation) => found.extend(work::explain(context, operation, victims)),
            _ if !harm.is_incident() => {}
            Source::Election(winner) => found.extend(failover::explain(context, winner, harm)),
            Source::Peer(_) | Source::Service(_) | Source::NameServer(_) => {
                found.push(calls::explain(context, *source, harm))
            }
            _ => found.extend(server::explain(context, *source, harm)),
        }
    }
    locks::explain(context, &idle, &mut found);
    hangs::explain(context, &mut found);
    drive_faults::explain(context, &mut found);
    server::add_faults(context, &mut found);
    errors::explain(context, &mut found);
    failover::name_exits(&mut found);

    let is_explained = |victim: &Victim| {
        let is_like = |it: &Victim| it.row.attributes == victim.row.attributes;
        found.iter().any(|it| {
            it.times.share_of(victim.row.times()) > 0.5
                && it.harm.victims.iter().take(1000).any(is_like)
        })
    };
    let all = [on_drives, on_links, idle, suspects].into_iter().flat_map(Suspects::into_values);
    let has_warning = found.iter().any(|it| it.severity > super::Severity::Info);
    let left = all.flatten().filter(|victim| !has_warning && !is_explained(victim)).collect();
    (found, left)
}
