//! Makes the history's row of a request, with one target's filters and redaction.

use std::borrow::Cow;

use borehole_model::{
    request_row::RequestRow,
    span::{Attr, Trace, Value},
    usage::Tenants,
};
use borehole_protocol::credentials;

use super::{Redaction, Sampler, proxies};

/// Nothing if the trace is not a client's HTTP request that passes the sampler's filters.
pub fn row_of<'a>(
    trace: &'a Trace,
    sampler: &Sampler,
    redaction: &Redaction,
    tenants: &'a Tenants,
) -> Option<RequestRow<'a>> {
    let root = trace.spans.first().filter(|_| trace.is_request())?;
    let client = proxies::client_of(&sampler.trusted_proxies, trace);
    (sampler.types.contains(root.trace_type) && sampler.filter.passes_from(root, client))
        .then_some(())?;
    let tenant = root.attributes.text(Attr::User).and_then(|user| tenants.of(user));
    let client = client.map(|address| address.to_string()).unwrap_or_default();
    if !redaction.hides_any() {
        let mut row = RequestRow { client: client.into(), ..unredacted(trace) };
        for text in [&mut row.bucket, &mut row.key, &mut row.user, &mut row.user_agent] {
            if let Cow::Owned(scrubbed) = credentials::scrub(text) {
                *text = scrubbed.into();
            }
        }
        return Some(RequestRow { tenant: tenant.unwrap_or_default().into(), ..row });
    }
    let mut hidden = trace.with_only(root.clone());
    redaction.apply(&mut hidden);
    Some(RequestRow {
        tenant: tenant.and_then(|name| redaction.user(name)).unwrap_or_default().into(),
        client: redaction.client(&client).unwrap_or_default().into(),
        ..unredacted(&hidden).into_owned()
    })
}

fn unredacted(trace: &Trace) -> RequestRow<'_> {
    let root = &trace.spans[0];
    let text = |attr| root.attributes.get(attr).and_then(Value::to_text);
    let number = |attr| root.attributes.number(attr).unwrap_or(0);
    RequestRow {
        start_unix_ns: root.start - root.start % 1000,
        duration_ns: root.end.saturating_sub(root.start),
        status: number(Attr::Status) as u16,
        failed: root.failed,
        request_bytes: number(Attr::RequestSize),
        response_bytes: number(Attr::ResponseSize),
        request_id: text(Attr::RequestId).unwrap_or_default(),
        node: trace.resource.text("host.name").unwrap_or_default().into(),
        operation: Cow::Borrowed(&root.name),
        bucket: text(Attr::Bucket).unwrap_or_default(),
        key: text(Attr::Key).or_else(|| text(Attr::Prefix)).unwrap_or_default(),
        user: text(Attr::User).unwrap_or_default(),
        user_agent: text(Attr::UserAgent).unwrap_or_default(),
        error: text(Attr::Error).unwrap_or_default(),
        ..RequestRow::default()
    }
}
