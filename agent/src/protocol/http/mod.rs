//! HTTP/1.x as a server sees it.

mod body;
mod connection;
mod exchange;
mod head;
#[cfg(test)]
mod tests;

pub use body::Stretch;
pub use connection::Connection;
pub use exchange::{Break, Exchange, Progress, Response};
pub use head::{Collected, HeadBuffer, REQUEST_STARTS};
pub use head::{Headers, RequestHead, ResponseHead};

/// The status that MinIO and nginx give a request whose client has closed its connection.
pub const CLIENT_CLOSED_REQUEST: u16 = 499;
