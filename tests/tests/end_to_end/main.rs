//! Borehole against real servers, clients and collectors. These tests need root, and trace only
//! processes that they start. Run them with `cargo xtask test`.

mod discovery;
mod errors;
mod export;
mod http;
mod live_settings;
mod old_kernel;
mod privacy;
mod raw_client;
mod sampling;
mod traces;
