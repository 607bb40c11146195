//! End-to-end tests that take most of a minute or more, for `cargo xtask test --long`. They take turns.

#[path = "../cluster/nodes.rs"]
mod nodes;
mod ozone_modes;
mod ozone_nodes;
mod peer_faults;
