//! The networks, file systems, containers and virtual machines that servers run on.

pub mod image;
pub mod kubelets;
pub mod kubernetes;
pub mod memory_dir;
pub mod network;
pub mod pid_namespace;
pub mod tls;
pub mod vm;
pub mod vm_minio;
pub mod vm_stack;
