//! Reads the request id and the error code from a response.

use std::io::Read;

use borehole_model::text::bounded;
use memchr::memmem;

use super::Request;
use crate::http::{ResponseHead, StreamSlice};

const ERROR_DOCUMENT: usize = 2048;
/// DeleteObjects lists each key's error among its successes.
const DELETE_RESULT: usize = 64 * 1024;
const MAX_CODE_LENGTH: usize = 64;
/// Operations that can answer 200 and then fail.
const FAIL_LATE: [&str; 3] = ["s3.CompleteMultipartUpload", "s3.CopyObject", "s3.UploadPartCopy"];

#[derive(Clone)]
pub struct Reply {
    pub request_id: Option<String>,
    pub server: Option<String>,
    code_in_header: Option<String>,
    gzipped: bool,
    /// The start of a body that can hold an error. An object's bytes are never kept.
    start: Vec<u8>,
    limit: usize,
}

impl Reply {
    pub fn new(request: &Request, head: &ResponseHead) -> Self {
        let header = |name| head.headers.get(name).map(|value| bounded(value, MAX_CODE_LENGTH));
        // HEAD has no body for its error, so some servers add a header such as x-NAME-error-code.
        let code_in_header =
            head.headers.ending_with("-error-code").filter(|_| head.status >= 300).and_then(code);
        Self {
            request_id: header("x-amz-request-id"),
            server: header("server"),
            code_in_header,
            gzipped: head
                .headers
                .get("content-encoding")
                .is_some_and(|coding| coding.eq_ignore_ascii_case(b"gzip")),
            start: Vec::new(),
            limit: match request.operation {
                operation if head.status >= 300 || FAIL_LATE.contains(&operation) => ERROR_DOCUMENT,
                "s3.DeleteObjects" => DELETE_RESULT,
                _ => 0,
            },
        }
    }

    pub fn memory(&self) -> usize {
        self.start.len()
    }

    pub fn absorb(&mut self, payload: StreamSlice) {
        // Slow operations keep the connection alive with spaces.
        let seen =
            if self.start.is_empty() { payload.seen.trim_ascii_start() } else { payload.seen };
        self.start.extend(seen.iter().take(self.limit - self.start.len()));
        if payload.unseen > 0 {
            self.limit = self.start.len();
        }
    }

    pub fn error_code(&self) -> Option<String> {
        let mut unzipped = Vec::new();
        if self.gzipped && !self.start.is_empty() {
            // The stream is usually cut short; what came before the error is kept.
            let mut decoder =
                flate2::read::GzDecoder::new(&self.start[..]).take(4 * DELETE_RESULT as u64);
            let _ = decoder.read_to_end(&mut unzipped);
        }
        let document = if self.gzipped { &unzipped } else { &self.start };
        let in_body = || {
            let error = memmem::find(document, b"<Error>")
                .or_else(|| memmem::find(document, b"<Error "))?;
            let rest = &document[error..];
            let rest = &rest[memmem::find(rest, b"<Code>")? + b"<Code>".len()..];
            code(&rest[..memchr::memchr(b'<', rest)?])
        };
        in_body().or_else(|| self.code_in_header.clone())
    }
}

/// Codes become labels, so anything that does not look like one is dropped.
fn code(text: &[u8]) -> Option<String> {
    let plain = text.iter().all(|byte| byte.is_ascii_alphanumeric() || b"._".contains(byte));
    (plain && (1..=MAX_CODE_LENGTH).contains(&text.len())).then(|| bounded(text, MAX_CODE_LENGTH))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn code_of(operation: &'static str, head: &str, body: &[u8]) -> Option<String> {
        let head = format!("HTTP/1.1 {head}\r\n\r\n");
        let request = Request { operation, ..Request::default() };
        let mut reply = Reply::new(&request, &ResponseHead::parse(head.as_bytes()).unwrap());
        reply.absorb(StreamSlice { seen: body, unseen: 0 });
        reply.error_code()
    }

    #[test]
    fn the_code_is_found_in_a_header_or_a_compressed_result() {
        assert_eq!(
            code_of("s3.HeadObject", "404 X\r\nX-Minio-Error-Code: NoSuchKey", b"").unwrap(),
            "NoSuchKey"
        );
        let mut zipped = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        let deleted = "<Deleted><Key>k</Key></Deleted>".repeat(900);
        write!(
            zipped,
            "<DeleteResult>{deleted}<Error><Key>k</Key><Code>AccessDenied</Code></Error>"
        )
        .unwrap();
        let code = code_of(
            "s3.DeleteObjects",
            "200 X\r\nContent-Encoding: gzip",
            &zipped.finish().unwrap(),
        );
        assert_eq!(code.unwrap(), "AccessDenied");
    }

    #[test]
    fn free_text_is_not_a_code() {
        assert_eq!(
            code_of("s3.GetObject", "500 X", b"<Error><Code>a b\x1b[2J</Code></Error>"),
            None
        );
    }
}
