//! Draws a span as one line, and a trace as a tree of such lines.

use std::collections::HashMap;

use crate::{
    humanize::{duration, size},
    span::{Attr, Span, Trace, Value},
    text::Escaped,
};

/// A longer path keeps its end, which is the part that differs.
const MAX_PATH_LENGTH: usize = 44;

/// `text` and `number` look up the span's attributes.
pub fn label<'a>(
    name: &str,
    is_root: bool,
    text: impl Fn(Attr) -> Option<&'a str>,
    number: impl Fn(Attr) -> Option<u64>,
) -> String {
    let object = text(Attr::Bucket)
        .map(|bucket| format!("{bucket}/{}", text(Attr::Key).or(text(Attr::Prefix)).unwrap_or("")));
    let path =
        text(Attr::FilePath).map(|path| match path.char_indices().nth_back(MAX_PATH_LENGTH - 1) {
            Some((at, _)) if at > 0 && !is_root => format!("…{}", &path[at..]),
            _ => path.to_owned(),
        });
    let bytes = number(Attr::Bytes).or(number(Attr::RequestSize).max(number(Attr::ResponseSize)));
    let parts = [
        Some(name.to_owned()),
        // These all have one name.
        text(Attr::RpcMethod).filter(|_| text(Attr::Method).is_some()).map(str::to_owned),
        number(Attr::Count).map(|count| format!("×{count}")),
        object.or(path).or(number(Attr::Block).map(|block| format!("block {block}"))).or(text(
            Attr::Drive,
        )
        .or(text(Attr::Device))
        .or(text(Attr::ServerAddress))
        .map(str::to_owned)),
        text(Attr::Question).or(text(Attr::Owner)).or(text(Attr::Function)).map(str::to_owned),
        text(Attr::Thread).map(|thread| format!("thread {thread}")),
        text(Attr::Waker).map(|waker| format!("woken by {waker}")),
        number(Attr::Status).map(|status| status.to_string()),
        bytes.filter(|bytes| *bytes > 0).map(size),
        text(Attr::Error).map(str::to_owned),
        number(Attr::Slowest).map(|slowest| format!("slowest {}", duration(slowest))),
        (text(Attr::ClockSkew).is_some() || number(Attr::ClockSkew).is_some())
            .then(|| "(clock corrected)".into()),
        text(Attr::Incomplete).map(|reason| format!("(incomplete: {reason})")),
    ];
    Escaped(&parts.into_iter().flatten().collect::<Vec<_>>().join("  ")).to_string()
}

/// Each span's line without its time, in the order that they are drawn.
pub fn outline(trace: &Trace) -> Vec<(String, &Span)> {
    let mut children: HashMap<_, Vec<&Span>> = HashMap::new();
    let mut roots = Vec::new();
    children.extend(trace.spans.iter().map(|span| (span.id, Vec::new())));
    for span in &trace.spans {
        span.parent.and_then(|parent| children.get_mut(&parent)).unwrap_or(&mut roots).push(span);
    }
    roots.sort_by_key(|span| span.start);
    let mut lines = Vec::new();
    let mut waiting: Vec<_> =
        roots.into_iter().rev().map(|span| (span, String::new(), "", "")).collect();
    while let Some((span, indent, branch, below)) = waiting.pop() {
        lines.push((format!("{indent}{branch}{}", label_of(span, branch.is_empty())), span));
        let mut own = children.remove(&span.id).unwrap_or_default();
        own.sort_by_key(|span| (span.is_total(), span.start));
        for (index, child) in own.into_iter().rev().enumerate() {
            let (branch, next) = if index == 0 { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            waiting.push((child, format!("{indent}{below}"), branch, next));
        }
    }
    lines
}

fn label_of(span: &Span, is_root: bool) -> String {
    let attributes = &span.attributes;
    let text = |key| match attributes.get(key)? {
        Value::Incomplete(reason) => Some(reason.name()),
        _ => attributes.text(key),
    };
    label(&span.name, is_root, text, |key| attributes.number(key))
}
