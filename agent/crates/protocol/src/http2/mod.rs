//! The syntax of HTTP/2 (RFC 9113), also on a connection that is joined midway.

pub mod frames;
pub mod hpack;

pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
