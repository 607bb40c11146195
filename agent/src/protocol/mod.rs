//! Turns a connection's bytes into requests and their outcomes. It does no I/O, reads no clock,
//! and trusts no length from the wire.

pub mod caller;
pub mod http;
pub mod s3;
