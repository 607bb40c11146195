//! The programs that send requests, or that use Borehole as a person would.

pub mod browser;
pub mod raw_client;
pub mod s3_client;
pub mod terminal;
pub mod traffic;
pub mod workload;
