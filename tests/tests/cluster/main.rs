//! End-to-end tests of traces across nodes. Each fills a small machine, so they take turns.

mod minio;
mod ozone;
