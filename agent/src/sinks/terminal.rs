//! Draws traces as trees.

use std::{
    fmt::Write as _,
    io::Write as _,
    sync::Arc,
    time::{Duration, Instant},
};

use borehole_model::{
    humanize::{duration, moment},
    loss::{Loss, Losses},
    outline::outline,
    span::{Attr, Span, SpanKind, Trace, TraceId},
};
use borehole_otlp::queue::QueueSender;
use indexmap::IndexMap;

const LABEL_WIDTH: usize = 88;

/// How long a tree waits for more of its callees' spans.
const CALLEE_TIMEOUT: Duration = Duration::from_secs(2);
const STEP: Duration = Duration::from_millis(100);

/// Prints to standard output until that is closed.
pub fn start(losses: Arc<Losses>) -> QueueSender {
    QueueSender::spawn(losses, |queue| {
        let mut growing = Growing::default();
        loop {
            let next = match growing.0.is_empty() {
                true => queue.take(1000),
                false => queue.gather(usize::MAX, Instant::now() + STEP),
            };
            let is_last = next.is_none();
            let mut traces: Vec<_> =
                next.into_iter().flatten().filter_map(|it| growing.add(it)).collect();
            let is_due =
                |_: &_, (_, since): &mut (_, Instant)| is_last || since.elapsed() > CALLEE_TIMEOUT;
            traces.extend(
                growing.0.extract_if(.., is_due).filter_map(|(_, (parts, _))| joined(parts)),
            );
            let text: String = traces.iter().map(render).collect();
            let written = std::io::stdout().write_all(text.as_bytes());
            let spans = traces.iter().map(|trace| trace.spans.len()).sum();
            queue.settle(spans, written.is_err().then_some(Loss::ExportFailed));
            if written.is_err() || is_last {
                return;
            }
        }
    })
}

/// The traces that make or serve calls, and when each last grew. The queue's limit bounds them.
#[derive(Default)]
struct Growing(IndexMap<TraceId, (Vec<Trace>, Instant)>);

impl Growing {
    /// Gives the trace back if it has no part in a call. Another agent's part can come before its caller's.
    fn add(&mut self, trace: Trace) -> Option<Trace> {
        let is_call = |span: &Span| {
            span.attributes.text(Attr::RpcSystem).is_some()
                && (span.kind == SpanKind::Client || span.parent.is_some())
        };
        if !(self.0.contains_key(&trace.id) || trace.spans.iter().any(is_call)) {
            return Some(trace);
        }
        let (parts, since) = self.0.entry(trace.id).or_insert_with(|| (Vec::new(), Instant::now()));
        parts.push(trace);
        *since = Instant::now();
        None
    }
}

/// Each callee's part begins with the name of its host, or of its service on the same host.
fn joined(mut parts: Vec<Trace>) -> Option<Trace> {
    parts.sort_by_key(|part| part.spans[0].parent.is_some());
    parts.into_iter().reduce(|mut whole, mut part| {
        let host = part
            .resource
            .text("host.name")
            .filter(|it| Some(*it) != whole.resource.text("host.name"));
        let place = host.or(part.resource.text("service.name")).unwrap_or_default();
        part.spans[0].name = format!("[{place}] {}", part.spans[0].name).into();
        whole.spans.extend(part.spans);
        whole
    })
}

fn render(trace: &Trace) -> String {
    let mut text = String::new();
    let lines = outline(trace);
    for (label, span) in &lines {
        let _ = write!(
            text,
            "{label:LABEL_WIDTH$} {:>9}",
            duration(if span.is_total() {
                span.busy()
            } else {
                span.end.saturating_sub(span.start)
            })
        );
        if !label.starts_with(['├', '└', '│', ' ']) {
            let _ = write!(text, "  {}Z", &moment(span.start)[11..23]);
        }
        text.push('\n');
    }
    text.extend(lines.first().and_then(|(_, root)| time_budget(root)));
    text + "\n"
}

/// The parts that took a hundredth of the time or more, the largest first.
fn time_budget(request: &Span) -> Option<String> {
    let part = |attr: Attr| Some((request.attributes.number(attr)?, attr.name()));
    let mut parts: Vec<_> = Attr::TIME_BUDGET.into_iter().filter_map(part).collect();
    let whole: u64 = parts.iter().map(|(time, _)| *time).sum();
    parts.retain(|(time, _)| *time > whole / 100);
    parts.sort_by_key(|(time, _)| std::cmp::Reverse(*time));
    let words = parts.into_iter().map(|(time, name)| {
        let name = name.trim_start_matches("borehole.time.").trim_end_matches("_ns");
        format!("{name} {}", duration(time))
    });
    let words = words.collect::<Vec<_>>().join(", ");
    (!words.is_empty()).then(|| format!("   time: {words}\n"))
}
