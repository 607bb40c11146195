//! End-to-end tests that take most of a minute or more, for `cargo xtask test --long`. They take turns.

mod alerts;
mod diagnosis;
#[path = "../end_to_end/go_checks.rs"]
mod go_checks;
mod hung_mount;
#[path = "../cluster/nodes.rs"]
mod nodes;
mod other_servers;
mod ozone_modes;
mod ozone_nodes;
mod ozone_paths;
mod ozone_site;
mod releases;
mod sampling;
#[path = "../cluster/uploads.rs"]
mod uploads;
