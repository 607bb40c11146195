//! The calls between the nodes of a MinIO cluster: small ones on its grid, and bulk data over HTTP.

mod names;

use std::{sync::LazyLock, time::UNIX_EPOCH};

use borehole_model::{
    event::GridCall,
    hop::{Callee, Hop, HopKey},
};

use crate::http::RequestHead;

/// The `rpc.system.name` of the calls between nodes that go over HTTP.
pub const REST_SYSTEM: &str = "minio_rest";
/// How the paths of the calls that reach a drive start.
pub const STORAGE_PATH: [u8; 8] = *b"/minio/s";

/// The sender's time, which a proxy passes on.
const TIME_HEADER: &str = "x-minio-time";
/// The query parameter of a call on a temporary file, whose path has a random UUID.
const TEMPORARY: &str = "volume=.minio.sys%2Ftmp";

/// A small call between nodes, many of which share one connection.
pub struct InternodeCall {
    pub span_name: &'static str,
    /// The value of `rpc.system.name`.
    pub system: &'static str,
    pub hop: Hop,
    /// The `host:port` of the other node.
    pub peer: String,
    pub size: u64,
}

impl InternodeCall {
    pub fn of(call: GridCall) -> Self {
        let url = String::from_utf8_lossy(call.other);
        Self {
            span_name: span_name(call.handler),
            system: "minio_grid",
            // A node draws its id when it starts.
            hop: Hop { key: HopKey::of(b"grid", &call.ids), callee: Callee(call.ids[1]) },
            peer: url.split_once("://").map_or(&*url, |(_, host)| host).into(),
            size: call.size,
        }
    }

    /// Returns an error's name, and whether it is a fault. Unknown text is not passed on.
    pub fn error(text: &[u8]) -> (&'static str, bool) {
        let among = |known: &[(&str, &'static str)]| {
            known.iter().find(|(own, _)| own.as_bytes() == text).map(|(_, name)| *name)
        };
        match among(&names::REFUSALS) {
            Some(name) => (name, false),
            None => (among(&names::FAULTS).unwrap_or("_OTHER"), true),
        }
    }
}

/// The name of a grid call's spans.
fn span_name(handler: u8) -> &'static str {
    static NAMES: LazyLock<Vec<String>> = LazyLock::new(|| {
        names::HANDLERS.split(' ').map(|name| format!("internal.{name}")).collect()
    });
    NAMES.get(usize::from(handler)).unwrap_or(&NAMES[0])
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RestCall {
    /// Nothing if the call cannot be told from others.
    pub hop: Option<Hop>,
    pub method: Option<&'static str>,
}

impl RestCall {
    /// `sequence` is the TCP sequence number just past the head, unless TLS hides it.
    pub fn of(head: &RequestHead, sequence: Option<u32>) -> Option<Self> {
        let target = head.target.strip_prefix("/minio/")?;
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        ["storage/", "peer/"].iter().find(|start| path.starts_with(*start))?;
        let last = path.rsplit('/').next()?;
        let method = names::REST_METHODS.iter().find(|(own, _)| *own == last).map(|it| it.1);
        let key_of = |numbers: &[u64]| HopKey::of(head.target.as_bytes(), numbers);
        let key = match head.headers.number(TIME_HEADER) {
            Some(nanoseconds) => Some(key_of(&[nanoseconds])),
            // Releases before 2024-07-26 send a date, to the second, so equal calls can share it.
            // A temporary file has a name of its own. Other calls need their place in the stream.
            None => {
                let date = humantime::parse_rfc3339(head.headers.text(TIME_HEADER)?).ok()?;
                let second = date.duration_since(UNIX_EPOCH).ok()?.as_secs();
                let is_unique =
                    method == Some("CreateFile") && query.split('&').any(|it| it == TEMPORARY);
                let place = if is_unique { Some(0) } else { sequence };
                place.map(|place| key_of(&[second, place.into()]))
            }
        };
        let callee = Callee::named(head.headers.get("host")?);
        Some(Self { hop: key.map(|key| Hop { key, callee }), method })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(target: &str, headers: &str) -> Option<RestCall> {
        read_at(target, headers, None)
    }

    fn read_at(target: &str, headers: &str, sequence: Option<u32>) -> Option<RestCall> {
        let head = format!("POST {target} HTTP/1.1\r\nHost: n:9\r\n{headers}\r\n");
        RestCall::of(&RequestHead::parse(head.as_bytes())?, sequence)
    }

    #[test]
    fn a_call_over_http_is_named_by_its_time_and_target_whatever_a_proxy_adds() {
        let target = "/minio/storage/d1/v63/cfile?fp=a/rxl";
        let call = read(target, "X-Minio-Time: 5\r\n").unwrap();
        assert_eq!(call.method, Some("CreateFile"));
        assert_eq!(read(target, "Via: proxy\r\nx-minio-time: 5\r\n"), Some(call));
        assert_ne!(read(target, "X-Minio-Time: 6\r\n"), Some(call));
        assert_eq!(
            [read(target, ""), read("/minio/health/live", "X-Minio-Time: 5\r\n")],
            [None; 2]
        );
    }

    #[test]
    fn equal_calls_whose_time_is_a_date_never_share_a_key() {
        let hop = |call: &str, sequence| {
            let target = format!("/minio/storage/d1/v59/{call}");
            read_at(&target, "X-Minio-Time: 2024-02-06T21:36:22Z\r\n", sequence).unwrap().hop
        };
        let read = "readfilestream?file-path=cat%2Fpart.1&volume=photos";
        assert!(hop(read, Some(7)).is_some() && hop(read, Some(7)) != hop(read, Some(900)));
        let write = "createfile?file-path=3f2a%2Fpart.1&volume=.minio.sys%2Ftmp";
        assert!(hop(write, None).is_some() && hop(write, None) == hop(write, Some(7)));
        assert_eq!([hop(read, None), hop("createfile?volume=.minio.sys", None)], [None; 2]);
    }

    #[test]
    fn handlers_and_errors_have_names_from_a_fixed_set() {
        let names =
            ["internal.Lock", "internal.RenameData", "internal.CheckParts", "internal.Call"];
        assert_eq!([1, 73, 77, 200].map(span_name), names);
        assert_eq!(InternodeCall::error(b"file not found"), ("file_not_found", false));
        assert_eq!(
            InternodeCall::error(b"open /d1/bucket/key: input/output error"),
            ("_OTHER", true)
        );
    }

    proptest! {
        #![proptest_config(borehole_model::testing::seeded())]

        #[test]
        fn what_is_neither_a_number_nor_a_date_is_no_time(path in "[a-z/?%]{0,20}", time in "[0-9x-]{0,24}") {
            let call = read(&format!("/minio/peer/{path}"), &format!("X-Minio-Time: {time}\r\n"));
            prop_assert_eq!(call.is_some(), time.parse::<u64>().is_ok());
        }
    }
}
