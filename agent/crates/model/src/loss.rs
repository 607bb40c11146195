//! Counters of everything that the agent saw, or should have seen, and did not deliver.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

macro_rules! losses {
    ($($variant:ident $name:literal,)+) => {
        /// docs/limits.md explains each.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Loss { $($variant,)+ }

        const NAMES: &[&str] = &[$($name,)+];
    };
}

losses! {
    RingFull "ring_full",
    RingCrowded "ring_crowded",
    ProbeSkipped "probe_skipped",
    ThreadTableFull "thread_table_full",
    TaskTableFull "task_table_full",
    MalformedEvent "malformed_event",
    ConnectionTableFull "connection_table_full",
    StreamLost "stream_lost",
    ResponseUnpaired "response_unpaired",
    TlsConnection "tls_connection",
    TlsUnplaced "tls_unplaced",
    UringUnread "uring_unread",
    TraceTableFull "trace_table_full",
    SpanLimit "span_limit",
    BlockUnmatched "block_unmatched",
    BlockTableFull "block_table_full",
    BlockRequestTooLarge "block_request_too_large",
    TableEvicted "table_evicted",
    HopUnsent "hop_unsent",
    HopUnjoined "hop_unjoined",
    HopTableFull "hop_table_full",
    PeerRefused "peer_refused",
    CallerCapped "caller_capped",
    QueueFull "queue_full",
    ExportRefused "export_refused",
    ExportFailed "export_failed",
    FileFull "file_full",
    SeriesTableFull "series_table_full",
    MetricsUnsent "metrics_unsent",
    UserTableFull "user_table_full",
    LookupTableFull "lookup_table_full",
}

impl Loss {
    /// Those that each target has its own of.
    pub const OF_TARGETS: [Self; 4] =
        [Self::CallerCapped, Self::QueueFull, Self::ExportRefused, Self::ExportFailed];

    pub fn name(self) -> &'static str {
        NAMES[self as usize]
    }
}

#[derive(Debug, Default)]
pub struct Losses {
    counts: [AtomicU64; NAMES.len()],
    whole: Option<Arc<Losses>>,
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
        if let Some(index) = NAMES.iter().position(|known| *known == name) {
            self.counts[index].fetch_add(count, Relaxed);
        }
    }

    pub fn get(&self, loss: Loss) -> u64 {
        self.counts[loss as usize].load(Relaxed)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> {
        NAMES.iter().copied().zip(self.counts.iter().map(|count| count.load(Relaxed)))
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
