//! The syntax of HTTP/1.x messages.

pub(crate) mod body;
pub(crate) mod head;

pub use body::StreamSlice;
pub use head::{Collected, HeadBuffer, Headers, REQUEST_STARTS, RequestHead, ResponseHead};
