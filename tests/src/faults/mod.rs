//! Faults that a test injects into its own processes, mounts and networks.

pub mod auth_plugin;
pub mod cgroup;
pub mod cpu_limit;
pub mod name_server;
pub mod redis;
pub mod relay;
pub mod slow_drive;
