//! Sample rates as thresholds, after OpenTelemetry's consistent probability sampling: a trace is
//! kept when its 56-bit random value reaches the threshold, so lower rates keep subsets.

use std::{str::FromStr, time::Duration};

use crate::{
    operations, profile,
    span::{Attr, Trace, name},
    text,
    trace_type::TraceType,
};

const RANGE: u64 = 1 << 56;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    pub share: f64,
    pub threshold: u64,
}

impl Rate {
    pub const NEVER: Self = Self { share: 0.0, threshold: RANGE };

    pub fn new(share: f64) -> Self {
        let kept = (share * RANGE as f64) as u64;
        // Four hex digits after any leading f, as the specification suggests.
        let unit = 1 << (kept.max(1).ilog2() / 4 * 4).min(52).saturating_sub(12);
        Self { share, threshold: (RANGE - kept + unit / 2) / unit * unit }
    }

    pub fn keeps(self, random: u64) -> bool {
        random >= self.threshold
    }

    /// How many traces one that was kept at this threshold stands for.
    pub fn weight(threshold: u64) -> f32 {
        (RANGE as f64 / (RANGE - threshold) as f64) as f32
    }

    /// Up to 14 hex digits, without the zeroes at the end.
    pub fn format_threshold(threshold: u64) -> String {
        format!("{:0<1}", format!("{threshold:014x}").trim_end_matches('0'))
    }

    pub fn parse_threshold(digits: &str) -> Option<u64> {
        let missing = 14_usize.checked_sub(digits.len())?;
        let number = u64::from_str_radix(digits, 16).ok().filter(|_| !digits.starts_with('+'))?;
        Some(number << (4 * missing))
    }

    /// The member of `tracestate` that tells a back end how many traces this one stands for.
    pub fn trace_state(threshold: u64) -> String {
        format!("ot=th:{}", Self::format_threshold(threshold))
    }

    /// The threshold in a `tracestate`, such as `a=b,ot=rv:1a2b3c4d5e6f70;th:e666`.
    pub fn threshold_in(state: &str) -> Option<u64> {
        let own = state.split(',').find_map(|member| member.trim().strip_prefix("ot="))?;
        Self::parse_threshold(own.split(';').find_map(|part| part.strip_prefix("th:"))?)
    }
}

impl FromStr for Rate {
    type Err = &'static str;

    fn from_str(typed: &str) -> Result<Self, Self::Err> {
        let typed = text::unquote(typed);
        let (number, whole) =
            typed.strip_suffix('%').map_or((typed, 1.0), |number| (number.trim(), 100.0));
        let share = number
            .parse::<f64>()
            .ok()
            .map(|number| number / whole)
            .filter(|share| (0.0..=1.0).contains(share));
        share
            .map(Self::new)
            .ok_or("give a share from 0 to 1 with a decimal point, such as 0.01, or 1%")
    }
}

/// A rate for the spans of one name.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    name: String,
    pub rate: Rate,
}

impl Rule {
    pub fn matches(&self, span_name: &str) -> bool {
        let bare = span_name.split_once('.').map_or(span_name, |(_, bare)| bare);
        self.name.eq_ignore_ascii_case(span_name) || self.name.eq_ignore_ascii_case(bare)
    }

    /// The one HTTP method that it can apply to, if there is one.
    pub fn method(&self) -> Option<&'static str> {
        operations::method_of(&self.name)
    }
}

impl FromStr for Rule {
    type Err = &'static str;

    fn from_str(typed: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "write each rule as NAME:RATE, such as PutObject:0.5";
        let (name, rate) = typed.split_once([':', '=']).ok_or(FORM)?;
        let name = Some(text::unquote(name)).filter(|name| !name.is_empty()).ok_or(FORM)?;
        // Layers reuse the names of S3 operations, but people mean the request.
        let request =
            Some(format!("s3.{name}")).filter(|name| operations::method_of(name).is_some());
        Ok(Self { name: request.unwrap_or_else(|| name.into()), rate: rate.parse()? })
    }
}

/// How many traces a target's copy stands for, if a rate has kept it.
pub fn weight(kept: &Trace) -> Option<f32> {
    let own = kept.spans.first()?.attributes.text(Attr::Threshold).and_then(Rate::parse_threshold);
    own.or_else(|| Rate::threshold_in(&kept.state)).map(Rate::weight)
}

/// While requests from `slow` on are kept, the kernel reports each call from this length on.
pub fn slow_call(slow: Duration) -> Duration {
    slow / 20
}

/// Whether a span can be slow. Background work lasts as long as it likes, so only a single
/// call of it can be. `is_request` is true for a request that is served or sent.
pub fn is_timed(name: &str, trace_type: Option<TraceType>, is_request: bool) -> bool {
    is_request && !profile::is_long_running(name)
        || trace_type == Some(TraceType::Os)
        || [name::PAUSE, name::DRIVE_LOAD, name::ELECTION, name::RETRIED_CALL].contains(&name)
}
