//! The rig that tests, demos and benchmarks share. It starts real servers, clients and
//! collectors on loopback, and knows Borehole only as a command.

pub mod accuracy;
pub mod agent;
pub mod browser;
pub mod collector;
pub mod cpu_limit;
pub mod cycles;
pub mod faults;
pub mod fleet;
pub mod go_server;
pub mod hdfs;
pub mod hop_cost;
pub mod image;
pub mod jaeger;
pub mod java;
pub mod kerberos;
pub mod kubelets;
pub mod kubernetes;
pub mod memory_dir;
pub mod minio;
pub mod minio_cluster;
pub mod name_server;
pub mod network;
pub mod otel_collector;
pub mod other_servers;
pub mod overhead;
pub mod ozone;
pub mod process;
pub mod prometheus;
pub mod recording;
pub mod relay;
pub mod s3_client;
pub mod scale;
pub mod service;
pub mod slow_drive;
pub mod spans;
pub mod terminal;
pub mod tls;
pub mod tools;
pub mod vm;
pub mod vm_minio;
pub mod vm_stack;

use std::path::Path;

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("this crate is a folder of the workspace")
}
