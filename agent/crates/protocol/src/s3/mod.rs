//! What an HTTP exchange means in S3. Only fields named here leave this module, so signatures,
//! tokens and object data cannot reach a span.

mod reply;
mod request;

pub use reply::Reply;
pub use request::Request;
