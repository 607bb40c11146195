//! Collects an HTTP/1.x head across calls, and parses it.

use httparse::{EMPTY_HEADER, Header, ParserConfig};

use super::body::{Body, StreamSlice};

/// 64 KiB of headers, and a request line.
pub const MAX_HEAD_SIZE: usize = 66 * 1024;

pub const REQUEST_STARTS: &[&[u8]] = &[
    b"GET ",
    b"PUT ",
    b"HEAD ",
    b"POST ",
    b"DELETE ",
    b"OPTIONS ",
    b"PATCH ",
    b"TRACE ",
    b"CONNECT ",
];
pub const RESPONSE_STARTS: &[&[u8]] = &[b"HTTP/1."];

pub enum Collected {
    NeedsMore,
    /// These bytes do not begin a head.
    Foreign,
    Whole(Vec<u8>),
    /// The lines that came before the size limit or before bytes that were not copied.
    Cut(Vec<u8>),
}

#[derive(Default)]
pub struct HeadBuffer(Vec<u8>);

impl HeadBuffer {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn memory(&self) -> usize {
        self.0.capacity()
    }

    /// Whether `next` keeps what is here looking like one of `starts`.
    pub fn accepts(&self, next: &[u8], starts: &[&[u8]]) -> bool {
        starts.iter().any(|start| start.iter().zip(self.0.iter().chain(next)).all(|(a, b)| a == b))
    }

    pub fn collect(&mut self, input: &mut StreamSlice, starts: &[&[u8]]) -> Collected {
        if self.is_empty() {
            // Some clients send a line break after a body.
            input.take(input.seen.iter().take_while(|byte| b"\r\n".contains(byte)).count() as u64);
        }
        if !self.accepts(input.seen, starts)
            || (self.is_empty() && input.seen.is_empty() && input.unseen > 0)
        {
            *self = Self::default();
            return Collected::Foreign;
        }
        let ends_head = |at: &usize| {
            let mut before = input.seen[..*at].iter().rev().chain(self.0.iter().rev());
            matches!((before.next(), before.next()), (Some(b'\n'), _) | (Some(b'\r'), Some(b'\n')))
        };
        let room = MAX_HEAD_SIZE - self.0.len();
        let end = memchr::memchr_iter(b'\n', input.seen).find(ends_head).filter(|at| *at < room);
        self.0.extend(input.take(end.map_or(input.seen.len().min(room), |at| at + 1) as u64).seen);
        if end.is_some() {
            return Collected::Whole(std::mem::take(&mut self.0));
        }
        if input.is_empty() {
            return Collected::NeedsMore;
        }
        let mut lines = std::mem::take(&mut self.0);
        lines.truncate(memchr::memrchr(b'\n', &lines).map_or(0, |at| at + 1));
        lines.push(b'\n');
        Collected::Cut(lines)
    }
}

pub struct Headers<'a>(Vec<Header<'a>>);

impl<'a> Headers<'a> {
    pub fn new(fields: impl Iterator<Item = (&'a str, &'a [u8])>) -> Self {
        Self(fields.map(|(name, value)| Header { name, value }).collect())
    }

    fn room_for(head: &[u8]) -> Vec<Header<'a>> {
        vec![EMPTY_HEADER; memchr::memchr_iter(b'\n', head).count()]
    }

    pub fn get(&self, name: &str) -> Option<&'a [u8]> {
        self.all(name).next()
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = &'a [u8]> {
        self.0
            .iter()
            .filter(|header| header.name.eq_ignore_ascii_case(name))
            .map(|header| header.value)
    }

    pub fn ending_with(&self, suffix: &str) -> Option<&'a [u8]> {
        let ends = |name: &str| {
            name.get(name.len().wrapping_sub(suffix.len())..)
                .is_some_and(|end| end.eq_ignore_ascii_case(suffix))
        };
        self.0.iter().find(|header| ends(header.name)).map(|header| header.value)
    }

    pub fn text(&self, name: &str) -> Option<&'a str> {
        str::from_utf8(self.get(name)?).ok()
    }

    pub fn number(&self, name: &str) -> Option<u64> {
        self.text(name)?.trim().parse().ok()
    }

    /// The body that the headers announce (RFC 9112, section 6.3).
    pub fn body(&self) -> Option<Body> {
        let last_coding =
            self.text("transfer-encoding").and_then(|codings| codings.rsplit(',').next());
        if last_coding.is_some_and(|coding| coding.trim().eq_ignore_ascii_case("chunked")) {
            return Some(Body::CHUNKED);
        }
        self.get("content-length")?;
        Some(self.number("content-length").map_or(Body::Unframed, Body::sized))
    }
}

/// The server decides what is valid; an odd header must not hide a request that it serves.
fn lenient() -> ParserConfig {
    let mut config = ParserConfig::default();
    config.ignore_invalid_headers_in_requests(true).ignore_invalid_headers_in_responses(true);
    config
}

pub struct RequestHead<'a> {
    pub method: &'a str,
    pub target: &'a str,
    pub headers: Headers<'a>,
}

impl<'a> RequestHead<'a> {
    pub fn parse(head: &'a [u8]) -> Option<Self> {
        let mut headers = Headers::room_for(head);
        let mut request = httparse::Request::new(&mut headers);
        lenient().parse_request(&mut request, head).ok().filter(httparse::Status::is_complete)?;
        let (method, target, count) = (request.method?, request.path?, request.headers.len());
        headers.truncate(count);
        Some(Self { method, target, headers: Headers(headers) })
    }
}

pub struct ResponseHead<'a> {
    pub status: u16,
    pub headers: Headers<'a>,
}

impl<'a> ResponseHead<'a> {
    pub fn parse(head: &'a [u8]) -> Option<Self> {
        let mut headers = Headers::room_for(head);
        let mut response = httparse::Response::new(&mut headers);
        lenient().parse_response(&mut response, head).ok().filter(httparse::Status::is_complete)?;
        let (status, count) = (response.code?, response.headers.len());
        headers.truncate(count);
        Some(Self { status, headers: Headers(headers) })
    }
}
