//! A span in one line, for any tree that is drawn.

use crate::{
    figures::{duration, size},
    span::key,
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
