//! A command's request for a running agent's spans, and what it gets. The control socket and the
//! peer port both carry these.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::AtomicBool},
};

use prost::Message;
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, SemaphorePermit, mpsc};
use tonic::Status;

const MAX_TAPS: usize = 8;

#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
pub struct CaptureRequest {
    /// The same on every node, so that they judge as one target.
    #[prost(fixed64, tag = "1")]
    pub id: u64,
    /// Each as `key=value`.
    #[prost(string, repeated, tag = "2")]
    pub settings: Vec<String>,
    #[prost(bytes = "vec", tag = "3")]
    pub redact_key: Vec<u8>,
    /// Whether chunks are parts of a recording, rather than OTLP requests.
    #[prost(bool, tag = "4")]
    pub as_recording: bool,
    /// With this, each chunk is a frame of `top` as JSON, and one comes every so many milliseconds.
    #[prost(uint64, optional, tag = "5")]
    pub frame_period_ms: Option<u64>,
}

/// The first has no spans, and says that the agent's probes are live.
#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
pub struct Chunk {
    #[prost(bytes = "vec", tag = "1")]
    pub data: Vec<u8>,
    #[prost(uint64, tag = "2")]
    pub spans: u64,
    #[prost(uint64, tag = "3")]
    pub traces: u64,
    /// What the agent has lost since the chunk before.
    #[prost(btree_map = "string, uint64", tag = "4")]
    pub losses: BTreeMap<String, u64>,
    /// In the first: each server's name and pid.
    #[prost(string, repeated, tag = "5")]
    pub servers: Vec<String>,
}

/// The agent's end of a command's capture.
pub struct RemoteCapture {
    pub opening: CaptureRequest,
    /// Who asks, for the log.
    pub from: String,
    pub is_over: Arc<AtomicBool>,
    pub chunks: mpsc::Sender<Result<Chunk, Status>>,
}

impl RemoteCapture {
    /// Gives it back with its place, which is to be held while it lasts. With no place free, it is refused.
    pub fn admit(self) -> Option<(Self, SemaphorePermit<'static>)> {
        static TAPS: Semaphore = Semaphore::const_new(MAX_TAPS);
        let Ok(place) = TAPS.try_acquire() else {
            self.refuse(format!("{MAX_TAPS} commands capture from it already; end one"));
            return None;
        };
        Some((self, place))
    }

    pub fn refuse(self, reason: String) {
        let _ = self.chunks.try_send(Err(Status::invalid_argument(reason)));
    }

    /// Gives a function that waits for room, and returns whether the command is still there.
    pub fn into_sender(self) -> impl Fn(Chunk) -> bool + Send {
        move |chunk| self.chunks.blocking_send(Ok(chunk)).is_ok()
    }
}
