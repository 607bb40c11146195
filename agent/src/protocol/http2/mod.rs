//! HTTP/2 as a server sees it (RFC 9113), also on a connection that is joined midway.

mod connection;
pub mod frames;
pub mod hpack;
#[cfg(test)]
mod tests;

pub use connection::{Connection, PREFACE};
