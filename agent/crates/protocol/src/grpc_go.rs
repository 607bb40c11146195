//! The names and keys of calls that are read in grpc-go's own functions, and not on the wire.

use std::sync::{Mutex, PoisonError};

use borehole_model::{
    event::GrpcStream,
    hop::{Callee, Hop, HopKey},
};

use crate::rpc::GRPC_STATUSES;

const OTHER_NAME: &str = "grpc.Other";
/// A caller chooses the method, so only this many get a name.
const MAX_NAMES: usize = 512;

/// The span name for a method, which has the form `/package.Service/Method`.
pub fn span_name(method: &[u8]) -> &'static str {
    static NAMES: Mutex<Vec<&str>> = Mutex::new(Vec::new());
    let last = method.rsplit(|byte| *byte == b'/').next().and_then(|it| str::from_utf8(it).ok());
    let is_name = |it: &&str| !it.is_empty() && it.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let Some(last) = last.filter(is_name) else { return OTHER_NAME };
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    match names.iter().find(|name| name.strip_prefix("grpc.") == Some(last)) {
        Some(name) => name,
        None if names.len() < MAX_NAMES => names.push_mut(format!("grpc.{last}").leak()),
        None => OTHER_NAME,
    }
}

/// Nothing for a stream that is not on a TCP connection.
pub fn hop(stream: &GrpcStream) -> Option<Hop> {
    let GrpcStream { client, server, id, .. } = *stream;
    let key = HopKey::of(format!("grpc {client} {server}").as_bytes(), &[id]);
    (client.port() != 0).then(|| Hop { key, callee: Callee::at(server) })
}

/// The name of a status other than OK, and whether that is a fault.
pub fn error(code: u64) -> Option<(&'static str, bool)> {
    let name = *GRPC_STATUSES.get(code as usize).unwrap_or(&"UNKNOWN");
    // Go gives UNKNOWN for any plain error, such as that a file does not exist.
    let is_fault = matches!(name, "DEADLINE_EXCEEDED" | "INTERNAL" | "UNAVAILABLE" | "DATA_LOSS");
    (code != 0).then_some((name, is_fault))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_plain_text_and_their_number_is_bounded() {
        let names = [&b"/filer_pb.SeaweedFiler/CreateEntry"[..], b"/a/\x1b[2J", b"/a/", b"/\xff"];
        assert_eq!(names.map(span_name), ["grpc.CreateEntry", OTHER_NAME, OTHER_NAME, OTHER_NAME]);
        let last = (0..MAX_NAMES).map(|it| span_name(format!("/a/M{it}").as_bytes())).max();
        assert_eq!((last, span_name(names[0])), (Some(OTHER_NAME), "grpc.CreateEntry"));
    }
}
