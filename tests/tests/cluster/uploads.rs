//! The uploads in a client's log, and the nodes that stored each.

use borehole_tests::{servers::minio::Logged, spans::Spans};

use crate::nodes::nodes_with;

pub fn puts(log: &[Logged]) -> impl Iterator<Item = &str> {
    log.iter().filter(|it| it.operation == "PutObject").map(|it| &*it.key)
}

/// The nodes whose work on storing this key is in its upload's trace.
pub fn stored_by<'a>(spans: &'a Spans, key: &str) -> Vec<&'a str> {
    let upload = spans.request("s3.PutObject", key);
    upload.map_or(Vec::new(), |upload| nodes_with(spans, upload, "storage.RenameData"))
}
