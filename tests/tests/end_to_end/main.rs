//! Borehole against real servers, clients and collectors. These tests need root, and trace only
//! processes that they start. Run them with `cargo xtask test`.

mod block_io;
#[cfg(feature = "long")]
mod busy_faults;
mod connections;
mod deep_tier;
mod dependencies;
mod discovery;
mod errors;
mod export;
mod figures;
mod findings;
mod flight;
mod go_checks;
mod go_releases;
mod history;
mod history_faults;
mod http;
mod incidents;
mod interface;
mod live_settings;
mod metrics;
mod old_kernel;
mod privacy;
mod profiles;
mod proxies;
mod record;
mod replaced_files;
mod replay;
mod sampling;
mod stalls;
mod stats;
mod tenants;
mod tls;
mod top;
mod traces;
mod types;
mod unprofiled;
mod waits;
mod web_page;
