//! Who used the servers: requests and bytes from the totals, and the drives' work from the traces.

use borehole_model::usage::{self, OTHER_NODES, OTHERS, Usage, UsageBy, UsageRow};
use foldhash::HashMap;

use super::{Analysis, Unit, index::Role, labels::Label, request_log::Attributes};

/// Of each kind of name. The rest are added up.
const MAX_ROWS: usize = 1000;
const MAX_OWNERS: usize = 200_000;

/// The names that a request has.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Owner {
    user: Label,
    bucket: Label,
    prefix: Label,
    client: Label,
}

impl From<&Attributes> for Owner {
    fn from(&Attributes { user, bucket, prefix, client, .. }: &Attributes) -> Self {
        Self { user, bucket, prefix, client }
    }
}

#[derive(Default)]
pub struct DriveUsage {
    owners: HashMap<Owner, Usage>,
    jobs: HashMap<Label, Usage>,
    /// Of calls from other nodes whose request is not in the trace.
    other_nodes: Usage,
}

fn add_to(owners: &mut HashMap<Owner, Usage>, owner: Owner, usage: Usage) {
    let has_room = owners.len() < MAX_OWNERS || owners.contains_key(&owner);
    let others = Label::OTHERS;
    let rest = Owner { user: others, bucket: others, prefix: Label::NONE, client: others };
    *owners.entry(if has_room { owner } else { rest }).or_default() += usage;
}

impl DriveUsage {
    pub fn add(&mut self, unit: &Unit, is_for_a_node: bool, usage: Usage) {
        match unit.role {
            _ if is_for_a_node => self.other_nodes += usage,
            Role::Background => *self.jobs.entry(unit.attributes.operation).or_default() += usage,
            Role::Unattributed | Role::Stuck => {}
            _ => add_to(&mut self.owners, (&*unit.attributes).into(), usage),
        }
    }
}

impl Analysis {
    /// Whether every request is counted in the totals, and none is estimated from a trace.
    pub fn has_exact_totals(&self) -> bool {
        self.log.requests().all(|row| row.is_exact)
    }

    pub fn usage(&self) -> Vec<UsageRow> {
        let mut owners = self.drive_usage.owners.clone();
        // Where there are totals, a trace that they do not count is a call between nodes.
        let has_totals = self.log.rows.iter().any(|row| row.is_exact);
        for row in
            self.log.rows.iter().filter(|row| row.is_exact || !(has_totals && row.is_service))
        {
            let requests = row.count.round() as u64;
            let usage = Usage {
                requests,
                errors: if row.attributes.is_error() { requests } else { 0 },
                request_bytes: row.request_bytes,
                response_bytes: row.response_bytes,
                ..Usage::default()
            };
            add_to(&mut owners, (&row.attributes).into(), usage);
        }
        let of_owner = |(owner, usage): (Owner, Usage)| {
            let Owner { user, bucket, prefix, client } = owner;
            let [user, bucket, prefix, client] =
                [user, bucket, prefix, client].map(|it| &self.labels[it]);
            let tenant =
                (!self.tenants.0.is_empty()).then(|| self.tenants.of(user).unwrap_or_default());
            let names = [
                (UsageBy::User, user.into()),
                (UsageBy::Bucket, bucket.into()),
                (UsageBy::Prefix, usage::prefix_name(bucket, prefix)),
                (UsageBy::Client, client.into()),
            ];
            let names = names.into_iter().chain(tenant.map(|name| (UsageBy::Tenant, name.into())));
            names.map(move |(by, name)| UsageRow { by, name, usage })
        };
        let jobs = self.drive_usage.jobs.iter().map(|(job, usage)| (&self.labels[*job], *usage));
        let jobs = jobs.chain([(OTHER_NODES, self.drive_usage.other_nodes)]);
        let jobs = jobs.filter(|(_, usage)| usage.drive_calls > 0);
        let jobs =
            jobs.map(|(name, usage)| UsageRow { by: UsageBy::Job, name: name.into(), usage });
        let mut rows = usage::sum_up(owners.into_iter().flat_map(of_owner).chain(jobs));
        for kind in rows.chunk_by_mut(|a, b| a.by == b.by) {
            kind.iter_mut().skip(MAX_ROWS).for_each(|row| row.name = OTHERS.into());
        }
        usage::sum_up(rows)
    }

    /// The address of a proxy that most requests came through, and that was not trusted.
    pub fn untrusted_proxy(&self) -> Option<&str> {
        let mut forwarded = HashMap::<_, f64>::default();
        for row in self.log.requests().filter(|row| row.forwarded > 0) {
            *forwarded.entry(row.attributes.client).or_default() += f64::from(row.forwarded);
        }
        let all: f64 = self.log.requests().map(|row| row.count).sum();
        forwarded.into_iter().find(|(_, count)| *count > all / 2.0).map(|(it, _)| &self.labels[it])
    }
}
