//! A frame of `top`, as lines.

use borehole_analysis::present::table::Table;
use borehole_model::{
    humanize::{count, counted, duration, size},
    text::fit,
};

use super::{Call, Frame, Request, Summary};
use crate::metrics::RateSummary;

fn object(request: &Summary) -> String {
    [&request.bucket, &request.key].into_iter().flatten().cloned().collect::<Vec<_>>().join("/")
}

fn waits_for(request: &Request) -> String {
    let silence = duration(request.silent_ns);
    match (request.state, &request.call, &request.same_key[..]) {
        (_, Some(call), _) => format!("{} {}", call.name, call.path.as_deref().unwrap_or_default()),
        ("same_key", _, [oldest, rest @ ..]) => {
            let more = if rest.is_empty() { String::new() } else { format!(" +{}", rest.len()) };
            format!("behind {}{more}", oldest.operation)
        }
        (state, ..) => format!("{state}, silent {silence}"),
    }
}

fn call_row(call: &Call) -> [String; 4] {
    let age = format!("{}{}", if call.began_earlier { "over " } else { "" }, duration(call.age_ns));
    [
        age,
        call.name.into(),
        call.path.clone().unwrap_or_default(),
        call.kernel_function.clone().unwrap_or_default(),
    ]
}

fn rate_summaries(place: &'static str, rate_summaries: &[RateSummary]) -> Table {
    let row = |it: &RateSummary| {
        let p99 = it.p99_below_ns.map_or("-".into(), duration);
        [
            it.place.clone(),
            it.operation.clone(),
            format!("{:.1}", it.per_second),
            duration(it.mean_ns),
            p99,
        ]
    };
    Table::new(
        [place, "operation", ">a second", ">mean", ">p99 below"],
        rate_summaries.iter().map(row),
    )
}

/// Each table gets an even share of the rows, and what it does not need goes to the others.
pub fn lines(frame: &Frame, columns: usize, rows: usize) -> Vec<String> {
    let request = |it: &Request| {
        let own = &it.summary;
        [
            duration(own.age_ns),
            own.operation.clone(),
            object(own),
            own.client.clone().unwrap_or_default(),
            waits_for(it),
        ]
    };
    let blocks = frame
        .blocks
        .iter()
        .map(|it| [duration(it.age_ns), it.name.into(), it.device.clone(), size(it.bytes.into())]);
    let mut tables = vec![
        Table::new(
            [">age", "request", "object", "client", "now"],
            frame.requests.iter().map(request),
        ),
        Table::new(
            [">age", "file call", "path", "in the kernel"],
            frame.calls.iter().map(call_row),
        ),
        Table::new([">age", "block I/O", "device", ">size"], blocks),
        rate_summaries("service", &frame.operations),
        rate_summaries("drive", &frame.drives),
    ];
    tables.retain(|table| !table.rows.is_empty());
    let height =
        |share: usize| 1 + tables.iter().map(|it| 2 + it.rows.len().min(share)).sum::<usize>();
    let share = (1..=rows).take_while(|share| height(*share) <= rows).last().unwrap_or(1);
    let lost = frame
        .losses
        .iter()
        .filter(|it| *it.1 > 0)
        .map(|(name, number)| format!("; lost {name}={number}"));
    let heading = format!(
        "{}Z  in flight: {}, {}, {} block I/O{}",
        &frame.time[11..19],
        counted(frame.request_count as u64, "request"),
        counted(frame.calls.len() as u64, "file call"),
        count(frame.blocks.len() as u64),
        lost.collect::<String>()
    );
    let mut lines = vec![fit(&heading, columns).to_string()];
    for mut table in tables {
        table.rows.truncate(share);
        lines.extend([String::new()].into_iter().chain(table.lines(columns)));
    }
    lines
}
