//! Counters of everything that the agent saw, or should have seen, and did not deliver.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::named_enum;

named_enum! {
    Loss {
        /// Events that did not fit in the kernel's ring buffer.
        RingFull = "ring_full",
        /// Reads and writes of RPC that were not copied whole, to leave room for other events.
        RingCrowded = "ring_crowded",
        /// Probe runs that the kernel skipped, because that probe was already running on that CPU.
        ProbeSkipped = "probe_skipped",
        /// System calls that were not reported, because the kernel's table of threads was full.
        ThreadTableFull = "thread_table_full",
        /// Goroutines and outgoing requests that were not followed.
        TaskTableFull = "task_table_full",
        /// Events that could not be decoded.
        MalformedEvent = "malformed_event",
        /// Socket calls that were ignored, or requests that were given up, for lack of room.
        ConnectionTableFull = "connection_table_full",
        /// Times that the agent lost its place in a connection.
        StreamLost = "stream_lost",
        /// Responses and replies whose request was not seen.
        ResponseUnpaired = "response_unpaired",
        /// TLS connections whose plain text could not be read.
        TlsConnection = "tls_connection",
        /// Reads and writes of a TLS library whose socket could not be found.
        TlsUnplaced = "tls_unplaced",
        /// io_uring operations that cannot be followed.
        UringUnread = "uring_unread",
        /// Traces that were not made, because too many were open.
        TraceTableFull = "trace_table_full",
        /// Spans that were not made, because a trace or all open traces had too many.
        SpanLimit = "span_limit",
        /// Block requests that were queued and not seen to complete.
        BlockUnmatched = "block_unmatched",
        /// Block requests that did not fit in the kernel's table.
        BlockTableFull = "block_table_full",
        /// Block requests with more bios than can be followed.
        BlockRequestTooLarge = "block_request_too_large",
        /// Entries that a full table evicted. Some work then lacks its parent or an attribute.
        TableEvicted = "table_evicted",
        /// Calls whose callee's agent could not be sent the sampling decision.
        HopUnsent = "hop_unsent",
        /// Served calls that got no sampling decision, and so began traces of their own.
        HopUnjoined = "hop_unjoined",
        /// Served calls that could not wait for a decision, and decisions that were dropped, for lack
        /// of room.
        HopTableFull = "hop_table_full",
        /// Connections to the peer port that did not prove that they have the secret.
        PeerRefused = "peer_refused",
        /// Requests whose caller asked for a trace, past the target's `caller_limit`.
        CallerCapped = "caller_capped",
        /// Times that the deep tier was not attached in time for a slot, so that no request was sampled in it.
        SlotMissed = "slot_missed",
        /// Spans that were dropped, a whole trace at a time, because the destination was too slow.
        QueueFull = "queue_full",
        /// Spans that the collector refused.
        ExportRefused = "export_refused",
        /// Spans that could not be delivered in time.
        ExportFailed = "export_failed",
        /// Spans that a recording had no room for, at `--max-size` or `--flight-max-size`, or on a full
        /// or slow disk.
        FileFull = "file_full",
        /// Requests and file calls whose series of metrics had no room.
        SeriesTableFull = "series_table_full",
        /// Requests with metrics that failed, or that the collector refused in part.
        MetricsUnsent = "metrics_unsent",
        /// Block requests that could not be counted by their process's name.
        UserTableFull = "user_table_full",
        /// DNS queries that were not followed.
        LookupTableFull = "lookup_table_full",
        /// Notes of statistics that a recording lacks, because its destination was too slow.
        StatsDropped = "stats_dropped",
        /// Requests that have no row in the history, because its disk was too slow, was full or was refused.
        HistoryRows = "history_rows",
        /// Slow and failed traces that the history left out, past 50 a second. Their requests still have rows.
        HistoryCapped = "history_capped",
        /// Changes of live findings that a webhook was not told of, because it was away for too long.
        AlertUnsent = "alert_unsent",
    }
}

impl Loss {
    /// Those that each target has its own of.
    pub const OF_TARGETS: [Self; 4] =
        [Self::CallerCapped, Self::QueueFull, Self::ExportRefused, Self::ExportFailed];
}

#[derive(Debug)]
pub struct Losses {
    counts: [AtomicU64; Loss::ALL.len()],
    whole: Option<Arc<Losses>>,
}

impl Default for Losses {
    fn default() -> Self {
        Self { counts: std::array::from_fn(|_| AtomicU64::new(0)), whole: None }
    }
}

impl Losses {
    /// Counters for one part of the agent, which also add to those of the `whole`.
    pub fn part_of(whole: Arc<Self>) -> Self {
        Self { whole: Some(whole), ..Self::default() }
    }

    pub fn add(&self, loss: Loss, count: u64) {
        self.counts[loss as usize].fetch_add(count, Relaxed);
        self.whole.iter().for_each(|whole| whole.add(loss, count));
    }

    /// Adds to the counter of this name, if this version has it.
    pub fn add_named(&self, name: &str, count: u64) {
        if let Some(index) = Loss::ALL.iter().position(|known| known.name() == name) {
            self.counts[index].fetch_add(count, Relaxed);
        }
    }

    pub fn get(&self, loss: Loss) -> u64 {
        self.counts[loss as usize].load(Relaxed)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> {
        Loss::ALL.iter().map(|loss| (loss.name(), self.get(*loss)))
    }

    pub fn in_words(&self) -> String {
        Some(self.summary()).filter(|summary| !summary.is_empty()).unwrap_or("nothing".into())
    }

    /// The counters that are not zero, as `name=count`; empty when nothing was lost.
    pub fn summary(&self) -> String {
        let counted = self.iter().filter(|(_, count)| *count > 0);
        counted.map(|(name, count)| format!("{name}={count}")).collect::<Vec<_>>().join(" ")
    }
}
