//! Finds the end of the PROXY-protocol header, version 1 or 2, that a load balancer sends before
//! the client's first byte.

use crate::http::StreamSlice;

const V1_SIGNATURE: &[u8] = b"PROXY ";
const MAX_V1_LENGTH: usize = 107;
const V2_SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
/// The signature, the command, the address family, and the length of the rest.
const V2_FIXED_LENGTH: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Header {
    /// The bytes so far could also begin a request, as `P` does.
    Undecided,
    /// All the bytes so far are part of a header that goes on.
    Unfinished,
    /// The header ends with this many of the latest bytes.
    Ends(u32),
    Absent,
}

/// Servers read the header with the request, apart from it, or in several pieces.
#[derive(Default)]
pub struct HeaderReader {
    start: Vec<u8>,
    read: u64,
}

impl HeaderReader {
    /// Takes the bytes of the connection's next read, until it has answered `Ends` or `Absent`.
    pub fn feed(&mut self, bytes: StreamSlice) -> Header {
        let before = self.read;
        if self.start.len() as u64 == before {
            self.start.extend(bytes.seen.iter().take(MAX_V1_LENGTH - self.start.len()));
        }
        self.read += bytes.len();
        let start = &self.start;
        let begins_like = |signature: &[u8]| signature.iter().zip(start).all(|(a, b)| a == b);
        let length = if begins_like(V1_SIGNATURE) {
            memchr::memchr(b'\n', start).map(|at| at as u64 + 1)
        } else if begins_like(V2_SIGNATURE) {
            let fixed = start.first_chunk::<V2_FIXED_LENGTH>();
            fixed.map(|&[.., high, low]| {
                V2_FIXED_LENGTH as u64 + u64::from(u16::from_be_bytes([high, low]))
            })
        } else {
            return Header::Absent;
        };
        match length {
            Some(length) if length <= self.read => Header::Ends((length - before) as u32),
            Some(_) => Header::Unfinished,
            // The line is too long, or the kernel did not copy the bytes that give the length.
            None if self.read > start.len() as u64 => Header::Absent,
            None if start == b"P" || start == b"\r" || start == b"\r\n" => Header::Undecided,
            None => Header::Unfinished,
        }
    }
}

#[cfg(test)]
mod tests {
    use borehole_model::{
        event::{SocketAction, SocketCall},
        time::KernelTime,
    };
    use proptest::prelude::*;

    use super::*;
    use crate::session::{Progress, Session};

    /// What a session makes of these reads, and of one response.
    fn outcome<'a>(reads: impl Iterator<Item = &'a [u8]>) -> Vec<String> {
        let (mut session, mut out, mut read_at) = (None, Vec::new(), u32::MAX - 9);
        let answer = (SocketAction::Sent, &b"HTTP/1.1 204 X\r\n\r\n"[..]);
        let reads = reads.filter(|data| !data.is_empty());
        for (action, data) in reads.map(|data| (SocketAction::Received, data)).chain([answer]) {
            let call = SocketCall { read_at, ..crate::testing::socket_call(action, data) };
            let session = session.get_or_insert_with(|| Session::new(&call, 0, Default::default()));
            session.feed(&call, KernelTime(1), 0, &mut out);
            read_at = read_at.wrapping_add(call.length);
        }
        let line = |progress| match progress {
            Progress::Began { .. } => None,
            Progress::Ended(it) => Some(format!("{} {:?}", it.request.operation, it.incomplete)),
            Progress::Encrypted => Some("TLS".into()),
            _ => Some("loss".into()),
        };
        out.into_iter().filter_map(line).collect()
    }

    fn headers() -> [Vec<u8>; 5] {
        let v2 = |command: &[u8], length: u16| {
            [V2_SIGNATURE, command, &length.to_be_bytes(), &vec![b'\n'; length.into()]].concat()
        };
        [
            b"PROXY TCP4 192.0.2.1 192.0.2.2 56324 443\r\n".into(),
            b"PROXY UNKNOWN\r\n".into(),
            v2(b"\x21\x11", 12),
            v2(b"\x20\x00", 0),
            v2(b"\x21\x21", 300),
        ]
    }

    #[test]
    fn the_first_request_is_found_wherever_the_reads_divide_the_header() {
        for header in headers().into_iter().chain([Vec::new()]) {
            let stream = [&header[..], b"PUT /b/k HTTP/1.1\r\n\r\n"].concat();
            for size in 1..=stream.len() {
                assert_eq!(
                    outcome(stream.chunks(size)),
                    ["s3.PutObject None"],
                    "{stream:?} {size}"
                );
            }
        }
    }

    #[test]
    fn tls_is_recognised_after_a_header() {
        for header in headers() {
            assert_eq!(
                outcome([&[&header[..], b"\x16\x03\x01"].concat()[..]].into_iter()),
                ["TLS"]
            );
        }
    }

    proptest! {
        #![proptest_config(borehole_model::testing::seeded())]
        #[test]
        fn a_header_never_ends_past_the_bytes_that_were_read(
            reads in proptest::collection::vec(("(PROXY |\r\n\r\n\0\r\nQUIT\n|[\0\n\ra]){0,9}", 0..3_u64), 1..9),
        ) {
            let mut reader = HeaderReader::default();
            for (seen, unseen) in reads {
                let bytes = StreamSlice { seen: seen.as_bytes(), unseen };
                match reader.feed(bytes) {
                    Header::Ends(length) => prop_assert!(u64::from(length) <= bytes.len()),
                    Header::Absent => {}
                    Header::Undecided | Header::Unfinished => continue,
                }
                break;
            }
        }
    }
}
