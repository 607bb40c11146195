//! The private Unix socket through which commands talk to a running agent.
//! A connection carries one line of JSON each way, or one line and then the chunks of a capture.

mod capture;
mod messages;
mod socket;

pub use capture::LocalCapture;
pub use messages::{
    Answer, DeepTierStatus, HistoryStatus, PeerStatus, Request, ServerStatus, Status, TargetStatus,
};
pub use socket::{ControlError, DEFAULT_PATH, Listener, ask};
