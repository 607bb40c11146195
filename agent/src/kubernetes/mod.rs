//! What the agent asks of Kubernetes, with its pod's own service account: its peers, and the pods
//! of its node.

mod api;
mod choice;
mod endpoints;
mod pod;
mod watch;

pub use choice::Choice;
pub use endpoints::endpoints;
pub use watch::Pods;
