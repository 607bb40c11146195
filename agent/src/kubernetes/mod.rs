//! What the agent asks of Kubernetes, with its pod's own service account: its peers, and the pods
//! of its node.

mod api;
mod choice;
mod endpoints;
mod placement;
mod pod;
mod watch;

pub use choice::{Choice, Mark, mark, name};
pub use endpoints::endpoints;
pub use placement::Placement;
use watch::Pods;
