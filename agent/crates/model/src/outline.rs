//! Draws a span as one line, and a trace as a tree of such lines.

use std::collections::HashMap;

use crate::{
    figures::{duration, size},
    span::{Span, Trace, key},
    text::Inert,
};

/// A longer path keeps its end, which is the part that differs.
const LONGEST_PATH: usize = 44;

/// `text` and `number` look up the span's attributes.
pub fn label<'a>(
    name: &str,
    is_root: bool,
    text: impl Fn(&str) -> Option<&'a str>,
    number: impl Fn(&str) -> Option<u64>,
) -> String {
    let object = text(key::BUCKET)
        .map(|bucket| format!("{bucket}/{}", text(key::KEY).or(text(key::PREFIX)).unwrap_or("")));
    let path =
        text(key::FILE_PATH).map(|path| match path.char_indices().nth_back(LONGEST_PATH - 1) {
            Some((at, _)) if at > 0 && !is_root => format!("…{}", &path[at..]),
            _ => path.to_owned(),
        });
    let bytes = number(key::BYTES).or(number(key::REQUEST_SIZE).max(number(key::RESPONSE_SIZE)));
    let parts = [
        Some(name.to_owned()),
        // These all have one name.
        text(key::RPC_METHOD).filter(|_| text(key::METHOD).is_some()).map(str::to_owned),
        number(key::COUNT).map(|count| format!("×{count}")),
        object.or(path).or(number(key::BLOCK).map(|block| format!("block {block}"))).or(text(
            key::DRIVE,
        )
        .or(text(key::DEVICE))
        .or(text(key::SERVER_ADDRESS))
        .map(str::to_owned)),
        text(key::QUESTION).or(text(key::OWNER)).or(text(key::FUNCTION)).map(str::to_owned),
        text(key::THREAD).map(|thread| format!("thread {thread}")),
        text(key::WAKER).map(|waker| format!("woken by {waker}")),
        number(key::STATUS).map(|status| status.to_string()),
        bytes.filter(|bytes| *bytes > 0).map(size),
        text(key::ERROR).map(str::to_owned),
        number(key::SLOWEST).map(|slowest| format!("slowest {}", duration(slowest))),
        (text(key::CLOCK_SKEW).is_some() || number(key::CLOCK_SKEW).is_some())
            .then(|| "(clock corrected)".into()),
        text(key::INCOMPLETE).map(|reason| format!("(incomplete: {reason})")),
    ];
    Inert(&parts.into_iter().flatten().collect::<Vec<_>>().join("  ")).to_string()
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
        lines.push((format!("{indent}{branch}{}", label_of(span, branch.is_empty())), span));
        let mut own = children.remove(&span.id).unwrap_or_default();
        own.sort_by_key(|span| span.start);
        for (index, child) in own.into_iter().rev().enumerate() {
            let (branch, next) = if index == 0 { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            waiting.push((child, format!("{indent}{below}"), branch, next));
        }
    }
    lines
}

fn label_of(span: &Span, is_root: bool) -> String {
    let attributes = &span.attributes;
    label(&span.name, is_root, |key| attributes.text(key), |key| attributes.number(key))
}
