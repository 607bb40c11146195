//! Draws traces as trees.

use std::{
    collections::HashMap,
    fmt::Write as _,
    io::Write as _,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use super::Outlet;
use crate::{
    loss::{Loss, Losses},
    span::{Span, Trace, key},
    text::Inert,
};

const LABEL_WIDTH: usize = 88;
/// A longer path keeps its end, which is the part that differs.
const LONGEST_PATH: usize = 44;

/// Prints to standard output until that is closed.
pub fn start(losses: Arc<Losses>) -> Outlet {
    Outlet::spawn(losses, |queue| {
        while let Some(traces) = queue.take(1000) {
            let text: String = traces.iter().map(render).collect();
            let written = std::io::stdout().write_all(text.as_bytes());
            let spans = traces.iter().map(|trace| trace.spans.len()).sum();
            queue.settle(spans, written.is_err().then_some(Loss::ExportFailed));
            if written.is_err() {
                return;
            }
        }
    })
}

fn render(trace: &Trace) -> String {
    let mut text = String::new();
    for (label, span) in outline(trace) {
        let _ = write!(
            text,
            "{label:LABEL_WIDTH$} {:>9}",
            duration(span.end.saturating_sub(span.start))
        );
        if !label.starts_with(['├', '└', '│', ' ']) {
            let start =
                humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_nanos(span.start))
                    .to_string();
            let _ = write!(text, "  {}", &start[11..]);
        }
        text.push('\n');
    }
    text + "\n"
}

/// Each span's line without its time, in the order that they are drawn.
pub fn outline(trace: &Trace) -> Vec<(String, &Span)> {
    let mut children: HashMap<_, Vec<&Span>> = HashMap::new();
    let mut roots = Vec::new();
    for span in &trace.spans {
        span.parent.and_then(|parent| children.get_mut(&parent)).unwrap_or(&mut roots).push(span);
        children.insert(span.id, Vec::new());
    }
    roots.sort_by_key(|span| span.start);
    let mut lines = Vec::new();
    let mut waiting: Vec<_> =
        roots.into_iter().rev().map(|span| (span, String::new(), "", "")).collect();
    while let Some((span, indent, branch, below)) = waiting.pop() {
        lines.push((format!("{indent}{branch}{}", label(span, branch.is_empty())), span));
        let mut own = children.remove(&span.id).unwrap_or_default();
        own.sort_by_key(|span| span.start);
        for (index, child) in own.into_iter().rev().enumerate() {
            let (branch, next) = if index == 0 { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            waiting.push((child, format!("{indent}{below}"), branch, next));
        }
    }
    lines
}

fn label(span: &Span, is_root: bool) -> String {
    let (text, number) = (|name| span.attributes.text(name), |name| span.attributes.number(name));
    let object = text(key::BUCKET)
        .map(|bucket| format!("{bucket}/{}", text(key::KEY).or(text(key::PREFIX)).unwrap_or("")));
    let path =
        text(key::FILE_PATH).map(|path| match path.char_indices().nth_back(LONGEST_PATH - 1) {
            Some((at, _)) if at > 0 && !is_root => format!("…{}", &path[at..]),
            _ => path.to_owned(),
        });
    let bytes = number(key::BYTES).or(number(key::REQUEST_SIZE).max(number(key::RESPONSE_SIZE)));
    let parts = [
        Some(span.name.to_string()),
        number(key::COUNT).map(|count| format!("×{count}")),
        object.or(path).or(text(key::DRIVE).or(text(key::DEVICE)).map(str::to_owned)),
        number(key::STATUS).map(|status| status.to_string()),
        bytes.filter(|bytes| *bytes > 0).map(size),
        text(key::ERROR).map(str::to_owned),
        number(key::SLOWEST).map(|slowest| format!("slowest {}", duration(slowest))),
        text(key::INCOMPLETE).map(|reason| format!("(incomplete: {reason})")),
    ];
    Inert(&parts.into_iter().flatten().collect::<Vec<_>>().join("  ")).to_string()
}

fn size(bytes: u64) -> String {
    match (bytes.max(1).ilog2() / 10).min(4) {
        0 => format!("{bytes} B"),
        unit => format!(
            "{:.1} {}iB",
            bytes as f64 / (1u64 << (10 * unit)) as f64,
            ["K", "M", "G", "T"][unit as usize - 1]
        ),
    }
}

fn duration(nanoseconds: u64) -> String {
    match nanoseconds as f64 / 1e6 {
        milliseconds if milliseconds < 1.0 => format!("{milliseconds:.3} ms"),
        milliseconds if milliseconds < 10_000.0 => format!("{milliseconds:.1} ms"),
        milliseconds => format!("{:.1} s", milliseconds / 1e3),
    }
}
