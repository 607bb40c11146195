//! End-to-end tests of traces across nodes. Each fills a small machine, so they take turns.

mod chart;
mod commands;
mod kubernetes;
mod minio;
mod nodes;
mod peer_faults;
mod pods;
mod uploads;
