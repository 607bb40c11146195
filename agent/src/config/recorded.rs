//! The settings that a recording notes, so that its reader knows what it holds.

use super::{Key, Shown};

/// Returns the settings that decide what a recording holds. Under redaction, a filter would give a name away.
pub fn recorded_settings(
    shown: Vec<Shown>,
    redacts: bool,
) -> impl Iterator<Item = (String, String)> {
    shown.into_iter().filter(|shown| !shown.value.is_empty()).filter_map(move |shown| {
        let value = match shown.key {
            Key::Bucket | Key::Prefix | Key::User | Key::Client if redacts => "redacted".into(),
            Key::Bucket | Key::Prefix | Key::User | Key::Client => shown.value,
            Key::Type | Key::SampleRate | Key::SpanSampling | Key::Redact => shown.value,
            Key::KeepSlow | Key::KeepErrors | Key::StuckAfter => shown.value,
            Key::ApplicationAware | Key::FollowCaller => shown.value,
            Key::Flight | Key::History if shown.value != "off" => shown.value,
            _ => return None,
        };
        Some((shown.key.name().into(), value))
    })
}

#[cfg(test)]
mod tests {
    use borehole_otlp::recording::notes::setting;

    use super::*;

    #[test]
    fn a_reader_looks_for_the_keys_that_are_written() {
        for (key, read_as) in [
            (Key::SampleRate, setting::SAMPLE_RATE),
            (Key::SpanSampling, setting::SPAN_SAMPLING),
            (Key::KeepSlow, setting::KEEP_SLOW),
            (Key::StuckAfter, setting::STUCK_AFTER),
            (Key::KeepErrors, setting::KEEP_ERRORS),
            (Key::ApplicationAware, setting::APPLICATION_AWARE),
            (Key::FollowCaller, setting::FOLLOW_CALLER),
        ] {
            assert_eq!(key.name(), read_as);
        }
    }
}
