//! The storage servers that are traced.

pub mod go_server;
pub mod hdfs;
pub mod java;
pub mod kerberos;
pub mod minio;
pub mod minio_cluster;
pub mod other_servers;
pub mod ozone;
pub mod ozone_site;
pub mod tokio_server;
