//! What a recording says of itself. A note is a resource without spans, so other readers accept
//! it and store nothing.

/// On every note.
pub const FORMAT: &str = "borehole.recording.format";
pub const CURRENT_FORMAT: u64 = 1;

pub const HOST: &str = "host.name";
pub const AGENT_VERSION: &str = "borehole.version";
pub const KERNEL: &str = "os.version";
/// RFC 3339.
pub const TIME: &str = "borehole.recording.time";
/// Followed by the setting's key.
pub const SETTING: &str = "borehole.setting.";
/// Followed by the counter's name. The value is the total so far.
pub const LOSS: &str = "borehole.lost.";
/// The same, in a history. The value is what was lost since the note before.
pub const NEW_LOSS: &str = "borehole.newly_lost.";
/// On the last note: why the recording stopped.
pub const END: &str = "borehole.recording.end";

/// On a note of statistics, which has the resource of its server. The value is JSON.
pub const STATS: &str = "borehole.stats";

/// The keys of the settings from which a reader learns how a recording was sampled.
pub mod setting {
    pub const SAMPLE_RATE: &str = "sample_rate";
    pub const SPAN_SAMPLING: &str = "span_sampling";
    pub const KEEP_SLOW: &str = "keep_slow";
    pub const STUCK_AFTER: &str = "stuck_after";
    pub const KEEP_ERRORS: &str = "keep_errors";
    pub const APPLICATION_AWARE: &str = "application_aware";
    pub const FOLLOW_CALLER: &str = "follow_caller";
    /// Only the files of a history have this.
    pub const HISTORY: &str = "history";
}
