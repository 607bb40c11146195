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
