//! Draws traces as trees.

use std::{
    fmt::Write as _,
    io::Write as _,
    sync::Arc,
    time::{Duration, Instant},
};

use borehole_model::{
    humanize::{duration, time_of_day},
    loss::{Loss, Losses},
    outline::outline,
    span::{Attr, Span, Trace, TraceId},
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
            traces.extend(growing.0.extract_if(.., is_due).map(|(_, (trace, _))| trace));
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

/// The traces that have made calls, and when each last grew. The queue's limit bounds them.
#[derive(Default)]
struct Growing(IndexMap<TraceId, (Trace, Instant)>);

impl Growing {
    /// Gives the trace back if it has no part in a call.
    fn add(&mut self, mut trace: Trace) -> Option<Trace> {
        match self.0.get_mut(&trace.id) {
            Some((whole, since)) => {
                let service = trace.resource.text("service.name").unwrap_or_default();
                let root = &mut trace.spans[0];
                root.name = format!("[{service}] {}", root.name).into();
                whole.spans.extend(trace.spans);
                *since = Instant::now();
            }
            None if trace.calls().next().is_none() => return Some(trace),
            None => _ = self.0.insert(trace.id, (trace, Instant::now())),
        }
        None
    }
}

fn render(trace: &Trace) -> String {
    let mut text = String::new();
    let lines = outline(trace);
    for (label, span) in &lines {
        let _ = write!(
            text,
            "{label:LABEL_WIDTH$} {:>9}",
            duration(span.end.saturating_sub(span.start))
        );
        if !label.starts_with(['├', '└', '│', ' ']) {
            let _ = write!(text, "  {}Z", time_of_day(span.start));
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
