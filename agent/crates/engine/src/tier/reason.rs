//! Why the deep tier is on.

use borehole_model::named_enum;

named_enum! {
    Reason {
        /// `--deep-tier always` is set.
        Setting = "setting",
        /// A sample rate or a span rule is above 0.2, as it is while `top` runs.
        Rate = "rate",
        /// This kernel cannot detach probes quickly. Linux 6.10 and later can.
        Kernel = "kernel",
        /// The flight recorder is on. It has to explain a stall that comes once and without warning.
        FlightRecorder = "flight_recorder",
        /// The servers use so little CPU that the probes cost next to nothing.
        LightTraffic = "light_traffic",
        /// A request was slow, or a file call hangs.
        SlowRequest = "slow_request",
        /// A request or a block request failed.
        Failure = "failure",
        /// A caller asked for a trace.
        Caller = "caller",
        /// Another node has its deep tier on, and its traces pass through this node.
        Peer = "peer",
        /// A slot is open, or a request that it sampled is still running.
        Slot = "slot",
    }
}

impl Reason {
    /// The one that comes first in the list.
    pub fn gravest(a: Option<Self>, b: Option<Self>) -> Option<Self> {
        a.into_iter().chain(b).min_by_key(|reason| *reason as u8)
    }
}
