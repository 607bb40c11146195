//! End-to-end tests against servers other than MinIO. Each fills a small machine, so they are apart
//! from the other tests, and take turns.

mod any_server;
mod hadoop;
mod ozone;
mod rustls;

use borehole_tests::process::turn;
