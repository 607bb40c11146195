//! The tables that the report, the page and the interface share.

use borehole_model::{
    humanize::{count, counted, date_time, duration, local_time, period, size, time_of_day},
    request_row::RequestRow,
    usage::{UsageBy, UsageRow},
};

use super::table::{Table, bar};
use crate::analyze::{
    compare::{Change, Changes, Side},
    groups::{DriveFigures, Figures, Group, HISTOGRAM_BASE, HISTOGRAM_STEPS, Period},
    overview::{Entry, Overview},
    time_spent::Place,
};

/// Without exact totals, and with them.
pub const USAGE_TITLE: [&str; 2] = [
    "Usage (estimated from the traces)",
    "Usage (requests and bytes are exact; ~ marks an estimate)",
];

/// What was read, in a line.
pub fn extent(overview: &Overview) -> String {
    let requests = match counted(overview.requests, "request") {
        exact if overview.requests == overview.kept => exact,
        exact if overview.has_exact_totals => format!("{exact} ({} kept)", count(overview.kept)),
        estimate => format!("~{estimate} ({} kept)", count(overview.kept)),
    };
    format!(
        "{requests}, {}, {} from {}",
        counted(overview.spans, "span"),
        period(overview.end_unix_ns - overview.start_unix_ns),
        date_time(overview.start_unix_ns)
    )
}

/// The sections after the findings, but for the timeline, in order.
pub fn breakdowns(overview: &Overview, most: usize) -> Vec<(&'static str, Table)> {
    let some = |all: &[Group], heading| groups(heading, &all[..all.len().min(most)]);
    let tables = [
        ("Operations", some(&overview.operations, "operation")),
        ("Drives", drives(&overview.drives[..overview.drives.len().min(most)])),
        (
            USAGE_TITLE[usize::from(overview.has_exact_totals)],
            usage(&overview.usage, &UsageBy::ALL, most.div_ceil(4)),
        ),
        ("Buckets", some(&overview.buckets, "bucket")),
        ("Clients", some(&overview.clients, "client")),
        ("Users", some(&overview.users, "user")),
        ("Nodes", some(&overview.nodes, "node")),
        ("Background work", some(&overview.background, "work")),
        ("Long-running requests", some(&overview.long_running, "operation")),
    ];
    tables.into_iter().filter(|(_, table)| !table.rows.is_empty()).collect()
}

pub fn groups(heading: &'static str, groups: &[Group]) -> Table {
    let row = |Group { name, figures }: &Group| {
        let name = if name.is_empty() { "(none)".into() } else { name.clone() };
        let [p50, p99, total] = [figures.p50_ns, figures.p99_ns, figures.total_ns].map(duration);
        [name, count(figures.count), count(figures.kept), count(figures.errors), p50, p99, total]
    };
    let headings = [heading, ">count", ">kept", ">errors", ">p50", ">p99", ">total"];
    Table::new(headings, groups.iter().map(row)).with_kept_if_sampled()
}

pub fn drives(drives: &[DriveFigures]) -> Table {
    let row = |drive: &DriveFigures| {
        let [p50, p99, awaited] = [drive.p50_ns, drive.p99_ns, drive.awaited_ns].map(duration);
        let device = drive.device.clone().unwrap_or_default();
        let [calls, kept, errors] = [drive.calls, drive.kept, drive.errors].map(count);
        [drive.name.clone(), device, calls, kept, errors, p50, p99, awaited]
    };
    Table::new(
        ["drive", "device", ">calls", ">kept", ">errors", ">p50", ">p99", ">waited for"],
        drives.iter().map(row),
    )
    .with_kept_if_sampled()
}

/// The first `most` rows of each of these kinds.
pub fn usage(rows: &[UsageRow], kinds: &[UsageBy], most: usize) -> Table {
    let of_kind = |by: &UsageBy| {
        let by = *by;
        rows.iter().filter(move |row| row.by == by).take(most)
    };
    let row = |UsageRow { by, name, usage }: &UsageRow| {
        [
            by.name().into(),
            if name.is_empty() { "(none)".into() } else { name.clone() },
            count(usage.requests),
            count(usage.errors),
            size(usage.request_bytes),
            size(usage.response_bytes),
            format!("~{}", period(usage.drive_ns)),
            format!("~{}", count(usage.drive_calls)),
        ]
    };
    let headings =
        ["by", "name", ">requests", ">errors", ">received", ">sent", ">drive time", ">drive calls"];
    Table::new(headings, kinds.iter().flat_map(of_kind).map(row))
}

/// A `*` after an id says that the request's trace was kept.
pub fn requests(rows: &[RequestRow]) -> Table {
    let row = |it: &RequestRow| {
        let id = if it.request_id.is_empty() { &it.trace_id } else { &it.request_id };
        [
            local_time(it.start_unix_ns, "%F %T%.3f"),
            duration(it.duration_ns),
            format!("{} {}", it.status, it.error).trim_end().into(),
            it.operation.to_string(),
            it.object(),
            size(it.request_bytes.saturating_add(it.response_bytes)),
            (if it.tenant.is_empty() { &it.user } else { &it.tenant }).to_string(),
            it.client.to_string(),
            it.node.to_string(),
            format!("{id}{}", if it.trace_id.is_empty() { "  " } else { " *" }),
        ]
    };
    let headings = [
        ">start",
        ">took",
        "status",
        "operation",
        "object",
        ">size",
        "user",
        "client",
        "node",
        ">id",
    ];
    Table::new(headings, rows.iter().map(row))
}

/// All that is known of one request, as names and values.
pub fn request_facts(row: &RequestRow) -> Vec<(&'static str, String)> {
    let facts = [
        ("request id", row.request_id.to_string()),
        ("start", local_time(row.start_unix_ns, "%F %T%.3f %Z")),
        ("took", duration(row.duration_ns)),
        ("operation", row.operation.to_string()),
        ("object", row.object()),
        ("status", if row.status == 0 { "no answer".into() } else { row.status.to_string() }),
        ("error", row.error.to_string()),
        ("received", size(row.request_bytes)),
        ("sent", size(row.response_bytes)),
        ("user", row.user.to_string()),
        ("tenant", row.tenant.to_string()),
        ("client", row.client.to_string()),
        ("user agent", row.user_agent.to_string()),
        ("node", row.node.to_string()),
        ("trace id", row.trace_id.to_string()),
    ];
    facts.into_iter().filter(|(_, value)| !value.is_empty()).collect()
}

pub fn time_spent(places: &[Place]) -> Table {
    let row = |it: &Place| {
        [it.place.clone(), duration(it.slow_ns), it.typical_ns.map_or("-".into(), duration)]
    };
    Table::new(["critical path, mean per request", ">slow", ">typical"], places.iter().map(row))
}

/// The steps from the first that holds anything to the last: each one's bound, and its count.
pub fn histogram_steps(figures: &Figures) -> Vec<(String, u64)> {
    let bound = |step: usize| match step + 1 {
        HISTOGRAM_STEPS => format!("≥ {}", duration(HISTOGRAM_BASE << (step - 1))),
        _ => format!("< {}", duration(HISTOGRAM_BASE << step)),
    };
    let used = || (0..HISTOGRAM_STEPS).filter(|step| figures.histogram[*step] > 0);
    let steps = used().next().unwrap_or(1)..=used().next_back().unwrap_or(0);
    steps.map(|step| (bound(step), figures.histogram[step])).collect()
}

pub fn histogram(figures: &Figures, bar_columns: usize) -> Table {
    let most = figures.histogram.into_iter().max().unwrap_or(1) as f64;
    let row =
        |(bound, held): (String, u64)| [bound, count(held), bar(held as f64 / most, bar_columns)];
    Table::new([">latency", ">count", ""], histogram_steps(figures).into_iter().map(row))
}

pub fn timeline(periods: &[Period], bar_columns: usize) -> Table {
    let worst = periods.iter().map(|period| period.figures.p99_ns).max().unwrap_or(0).max(1) as f64;
    let row = |Period { start_unix_ns, figures, .. }: &Period| {
        let [p50, p99] = [figures.p50_ns, figures.p99_ns]
            .map(|it| if figures.count == 0 { "-".into() } else { duration(it) });
        let bar = bar(figures.p99_ns as f64 / worst, bar_columns);
        let [all, kept, errors] = [figures.count, figures.kept, figures.errors].map(count);
        [time_of_day(*start_unix_ns), all, kept, errors, p50, p99, bar]
    };
    let headings = [">from", ">count", ">kept", ">errors", ">p50", ">p99", ""];
    Table::new(headings, periods.iter().map(row)).with_kept_if_sampled()
}

pub fn slowest(entries: &[Entry]) -> Table {
    let row = |entry: &Entry| {
        let status = entry.status.map(|status| status.to_string()).unwrap_or_default();
        let status = status + if entry.failed { " !" } else { "" };
        [
            duration(entry.duration_ns),
            entry.name.clone(),
            entry.object.clone(),
            status,
            time_of_day(entry.start_unix_ns),
        ]
    };
    Table::new([">took", "operation", "object", ">status", ">start"], entries.iter().map(row))
}

pub fn all_changes(all: &Changes) -> impl Iterator<Item = Table> {
    let parts = [
        ("operation", &all.operations),
        ("drive", &all.drives),
        ("background work", &all.background),
    ];
    parts
        .into_iter()
        .filter(|(_, rows)| !rows.is_empty())
        .map(|(heading, rows)| changes(heading, rows))
}

fn changes(heading: &'static str, changes: &[Change]) -> Table {
    let row = |change: &Change| {
        let both = |figure: &dyn Fn(Side) -> String| {
            [change.before, change.after].map(|side| side.map_or("-".into(), figure)).join(" → ")
        };
        [
            change.name.clone(),
            both(&|side| count(side.count)),
            both(&|side| count(side.kept)),
            both(&|side| count(side.errors)),
            both(&|side| duration(side.p50_ns)),
            both(&|side| duration(side.p99_ns)),
        ]
    };
    let headings = [heading, ">count", ">kept", ">errors", ">p50", ">p99"];
    Table::new(headings, changes.iter().map(row)).with_kept_if_sampled()
}
