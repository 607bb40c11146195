//! Adds up every request of one target in groups, so that a recording has exact figures at any rate.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    hash::{BuildHasher, Hash, Hasher},
    sync::Arc,
};

use borehole_model::{
    event::Pid,
    profile,
    span::{Attr, Attributes, Resource, Span, Trace, Value},
    stats::{RequestGroup, RequestSums, duration_step, prefix_of, program_of, size_step},
    time::SECOND,
    usage::Tenants,
};
use foldhash::HashMap;

use super::{Redaction, Sampler, proxies};

/// The names that tell groups apart. Each is left out of new groups once there are this many.
const NAMES: [(Attr, usize); 5] = [
    (Attr::Key, 256),
    (Attr::UserAgent, 384),
    (Attr::ClientAddress, 512),
    (Attr::Bucket, 640),
    (Attr::User, 768),
];
const MAX_NAME_LENGTH: usize = 128;

struct Group {
    /// Its first request, with only the attributes that the whole group has.
    example: Trace,
    sums: RequestSums,
}

/// The groups of one server.
pub struct ServerTotals {
    pub resource: Arc<Resource>,
    pub groups: Vec<RequestGroup>,
}

/// Groups are found by a hash, so that counting a request copies no text.
#[derive(Default)]
pub struct RequestTotals(HashMap<u64, Group>);

/// The value that a request's group has for one of [`NAMES`].
fn name_of(root: &Span, attr: Attr) -> Option<Name<'_>> {
    match attr {
        Attr::ClientAddress => root.attributes.client_address().map(Name::Address),
        Attr::Key => {
            let key = root.attributes.text(Attr::Key).or(root.attributes.text(Attr::Prefix));
            key.map(|key| Name::Text(prefix_of(key)))
        }
        Attr::UserAgent => root.attributes.text(attr).map(|it| Name::Text(program_of(it))),
        _ => root.attributes.text(attr).map(Name::Text),
    }
}

#[derive(Hash)]
enum Name<'a> {
    Text(&'a str),
    Address(std::net::IpAddr),
}

impl RequestTotals {
    /// Counts a trace if it is a client's HTTP request that passes the sampler's filters.
    pub fn add(&mut self, trace: &Trace, sampler: &Sampler) {
        let is_request = trace.is_request()
            && sampler.types.contains(trace.spans[0].trace_type)
            && !profile::is_long_running(&trace.spans[0].name);
        if !is_request {
            return;
        }
        let is_forwarded = proxies::untrusted_proxy(&sampler.trusted_proxies, trace).is_some();
        let trace = proxies::see_through(&sampler.trusted_proxies, Cow::Borrowed(trace));
        let root = &trace.spans[0];
        if !sampler.filter.passes(root) {
            return;
        }
        let number = |attr| root.attributes.number(attr).unwrap_or(0);
        let sums = RequestSums {
            count: 1,
            duration_ns: root.end.saturating_sub(root.start),
            client_wait_ns: number(Attr::ClientWait),
            unread_ns: number(Attr::Unread),
            request_bytes: number(Attr::RequestSize),
            response_bytes: number(Attr::ResponseSize),
            cpu_samples: trace.origin.cpu_samples.into(),
            forwarded: is_forwarded.into(),
        };
        let mut hasher = foldhash::quality::FixedState::default().build_hasher();
        let steps =
            (size_step(sums.request_bytes + sums.response_bytes), duration_step(sums.duration_ns));
        let outcome = (number(Attr::Status), root.failed, root.attributes.text(Attr::Error));
        (trace.origin.pid, root.end / SECOND, &root.name, steps, outcome).hash(&mut hasher);
        // The hash of each start of the names, since a group that has them all may exist already.
        let mut hashes = [hasher.finish(); NAMES.len() + 1];
        for (index, (attr, _)) in NAMES.iter().enumerate().rev() {
            name_of(root, *attr).hash(&mut hasher);
            hashes[index] = hasher.finish();
        }
        let left_out = match self.0.contains_key(&hashes[0]) {
            true => 0,
            false => NAMES.iter().filter(|(_, most)| self.0.len() >= *most).count(),
        };
        let new = || Group { example: example(&trace, left_out), sums: RequestSums::default() };
        let group = self.0.entry(hashes[left_out]).or_insert_with(new);
        group.sums += sums;
        group.example.spans[0].end = group.example.spans[0].end.max(root.end);
    }

    /// Empties it.
    pub fn take(
        &mut self,
        redaction: &Redaction,
        tenants: &Tenants,
    ) -> BTreeMap<Pid, ServerTotals> {
        let mut by_server = BTreeMap::new();
        for (_, Group { mut example, sums }) in self.0.drain() {
            let tenant = example.spans[0].attributes.text(Attr::User).and_then(|it| tenants.of(it));
            let tenant = tenant.and_then(|name| redaction.user(name)).unwrap_or_default();
            redaction.apply(&mut example);
            let root = &example.spans[0];
            let text = |attr| {
                let text = root.attributes.get(attr).and_then(Value::to_text).unwrap_or_default();
                text[..text.floor_char_boundary(MAX_NAME_LENGTH)].to_owned()
            };
            let new = || ServerTotals { resource: example.resource.clone(), groups: Vec::new() };
            by_server.entry(example.origin.pid).or_insert_with(new).groups.push(RequestGroup {
                end_unix_ns: root.end,
                operation: root.name.to_string(),
                trace_type: root.trace_type.name().into(),
                bucket: text(Attr::Bucket),
                prefix: text(Attr::Key),
                user: text(Attr::User),
                tenant,
                client: text(Attr::ClientAddress),
                user_agent: text(Attr::UserAgent),
                status: root.attributes.number(Attr::Status).unwrap_or(0) as u16,
                error: text(Attr::Error),
                failed: root.failed,
                sums,
            });
        }
        by_server
    }
}

/// The request without its children, and without the first `left_out` of [`NAMES`].
fn example(trace: &Trace, left_out: usize) -> Trace {
    let (root, mut attributes) = (&trace.spans[0], Attributes::default());
    for (attr, _) in &NAMES[left_out..] {
        match name_of(root, *attr) {
            None | Some(Name::Text("")) => {}
            Some(Name::Text(text)) => attributes.set(*attr, text.to_owned()),
            Some(Name::Address(address)) => attributes.set(*attr, address),
        }
    }
    for attr in [Attr::Status, Attr::Error] {
        attributes.set_some(attr, root.attributes.get(attr).cloned());
    }
    trace.with_only(Span { attributes, ..root.clone() })
}

#[cfg(test)]
mod tests {
    use borehole_model::{span::SpanKind, trace_type::TraceType::S3};

    use super::*;
    use crate::sample::testing::sampler;

    fn upload(key: &str, user: &str) -> Trace {
        let mut trace = Trace::chain(&[S3]);
        let root = &mut trace.spans[0];
        (root.kind, root.start, root.end) = (SpanKind::Server, 0, 3_000_000);
        root.attributes.set(Attr::Method, "PUT");
        root.attributes.set(Attr::Key, key.to_owned());
        root.attributes.set(Attr::User, user.to_owned());
        root.attributes.set(Attr::RequestSize, 10);
        trace
    }

    fn groups(settings: &str, redact: &str, traces: &[Trace]) -> Vec<RequestGroup> {
        let mut totals = RequestTotals::default();
        traces.iter().for_each(|trace| totals.add(trace, &sampler(settings)));
        let taken = totals.take(&Redaction::parse(redact, b"secret").unwrap(), &Tenants::default());
        let mut groups: Vec<_> = taken.into_values().flat_map(|server| server.groups).collect();
        groups.sort_by_key(|group| std::cmp::Reverse(group.sums.count));
        groups
    }

    #[test]
    fn requests_that_are_alike_share_a_group_at_any_rate() {
        let traces = [upload("logs/1", "ann"), upload("logs/2", "ann"), upload("top", "bo")];
        let found = groups("sample_rate=0", "off", &traces);
        let found = found.iter().map(|it| (&*it.prefix, &*it.user, it.sums.request_bytes));
        assert_eq!(found.collect::<Vec<_>>(), [("logs/", "ann", 20), ("", "bo", 10)]);
    }

    #[test]
    fn groups_are_redacted() {
        let shown = format!("{:?}", groups("sample_rate=0", "all", &[upload("logs/1", "ann")]));
        assert!(shown.contains("count: 1") && !shown.contains("logs") && !shown.contains("ann"));
    }

    #[test]
    fn endless_names_cost_detail_and_no_request() {
        let traces = (0..5000).map(|index| match index % 2 {
            0 => upload("busy/key", "ann"),
            _ => upload(&format!("{index}/key"), &index.to_string()),
        });
        let found = groups("sample_rate=0", "off", &traces.collect::<Vec<_>>());
        assert_eq!((found.len(), found.iter().map(|it| it.sums.count).sum()), (769, 5000));
        assert_eq!((&*found[0].prefix, found[0].sums.count), ("busy/", 2500));
    }
}
