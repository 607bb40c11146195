//! What is particular to one product. The rest of the agent uses only the names below.

mod minio;
mod ozone;

/// The calls between the nodes of a Go server.
pub use minio::{InternodeCall, REST_SYSTEM, RestCall, STORAGE_PATH};
/// Reads whose work a write to a replicated log or a database's log is.
pub use ozone::journal;
pub(crate) use ozone::{Service, stream_command};
