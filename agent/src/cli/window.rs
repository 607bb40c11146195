//! `--since` and `--until`, as people type them.

use borehole_model::{humanize, text, time::Window};
use borehole_probe::clock::wall_clock;
use jiff::{Timestamp, ZonedDateTime, civil::Time, fmt::temporal::DateTimeParser, tz::TimeZone};

use crate::config::ConfigError;

const FORM: &str =
    "give a time such as 02:50, 2026-12-31 02:50 or 02:50Z, or a time ago such as 2h";

#[derive(Clone, Default, PartialEq, clap::Args)]
pub struct WindowFlags {
    /// Start at this time, such as 02:50, "2026-12-31 02:50", 02:50+01:00, or 2h for that long ago; local time unless it has a zone
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub since: Option<String>,
    /// End at this time, in the same forms [default: now]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub until: Option<String>,
}

impl WindowFlags {
    /// Without `--since`, it has this length. Without that too, it has no start.
    pub fn resolve(&self, usual_length: Option<u64>) -> Result<Window, ConfigError> {
        let now = Timestamp::from_nanosecond(wall_clock().into()).unwrap_or_default();
        self.resolve_at(&now.to_zoned_datetime(humanize::zone()), usual_length)
    }

    fn resolve_at(
        &self,
        now: &ZonedDateTime,
        usual_length: Option<u64>,
    ) -> Result<Window, ConfigError> {
        let read = |flag: &str, typed: &Option<String>| {
            let typed = typed.as_deref().map(text::unquote).filter(|typed| !typed.is_empty());
            let invalid = |typed: &str| {
                ConfigError(format!(
                    "invalid {flag} {:?}: {FORM}",
                    text::bounded(typed.as_bytes(), 64)
                ))
            };
            typed.map(|typed| parse(typed, now).ok_or_else(|| invalid(typed))).transpose()
        };
        let nanoseconds = |time: Timestamp| time.as_nanosecond().clamp(0, i64::MAX.into()) as u64;
        let [since, until] = [read("--since", &self.since)?, read("--until", &self.until)?];
        let fixed_end = if let Some(Typed::Fixed(end)) = until { end } else { now.timestamp() };
        let since = since.and_then(|it| {
            it.times_around(fixed_end).rfind(|time| it.is_fixed() || *time <= fixed_end)
        });
        let until = until.and_then(|it| match since {
            Some(since) => it.times_around(since).find(|time| it.is_fixed() || *time >= since),
            None => it.times_around(fixed_end).rfind(|time| *time <= fixed_end),
        });
        let last = until.map(nanoseconds);
        let usual =
            usual_length.map(|it| last.unwrap_or(nanoseconds(now.timestamp())).saturating_sub(it));
        let window = Window {
            since: since.map(nanoseconds).or(usual).unwrap_or(0),
            until: last.unwrap_or(Window::ALL.until),
        };
        match window.since <= window.until {
            true => Ok(window),
            false => Err(ConfigError("--since is after --until; swap them".into())),
        }
    }
}

enum Typed {
    Fixed(Timestamp),
    /// Its day goes by the other end of the window, or else by the present.
    TimeOfDay(Time, TimeZone),
}

impl Typed {
    fn is_fixed(&self) -> bool {
        matches!(self, Self::Fixed(_))
    }

    /// What it can mean near another time, in order.
    fn times_around(&self, other: Timestamp) -> std::vec::IntoIter<Timestamp> {
        let (time, zone) = match self {
            Self::Fixed(time) => return vec![*time].into_iter(),
            Self::TimeOfDay(time, zone) => (*time, zone),
        };
        let day = zone.to_datetime(other).date();
        let days = [day.yesterday().ok(), Some(day), day.tomorrow().ok()].into_iter().flatten();
        days.flat_map(|day| zone.to_timestamp(day.to_datetime(time)))
            .collect::<Vec<_>>()
            .into_iter()
    }
}

fn parse(typed: &str, now: &ZonedDateTime) -> Option<Typed> {
    let lower = typed.to_lowercase();
    let ago =
        lower.trim_start_matches("now").trim_start_matches('-').trim_end_matches("ago").trim();
    if lower == "now" {
        return Some(Typed::Fixed(now.timestamp()));
    } else if let Ok(length) = text::duration(ago) {
        return now.timestamp().checked_sub(length).ok().map(Typed::Fixed);
    }
    let (local, zone) = split_zone(typed);
    let zone = zone.unwrap_or_else(|| now.time_zone().clone());
    let today = zone.to_datetime(now.timestamp()).date();
    let (day, rest) = local
        .split_once([' ', 'T', 't'])
        .filter(|_| local.contains('-'))
        .or(local.split_once(' '))
        .unwrap_or((local, ""));
    let time_of_day = |typed: &str| match typed.trim() {
        "" => Some(Time::midnight()),
        typed => format!("{}{typed}", if typed.find(':')? == 1 { "0" } else { "" }).parse().ok(),
    };
    let date = match day.to_lowercase().as_str() {
        "today" => Some(today),
        "yesterday" => today.yesterday().ok(),
        _ => day.parse().ok(),
    };
    match date {
        Some(date) => {
            zone.to_timestamp(date.to_datetime(time_of_day(rest)?)).ok().map(Typed::Fixed)
        }
        None => Some(Typed::TimeOfDay(time_of_day(local).filter(|_| !local.is_empty())?, zone)),
    }
}

/// A zone is `Z`, `UTC`, an offset or a name such as `Europe/Berlin`.
fn split_zone(typed: &str) -> (&str, Option<TimeZone>) {
    let zone = |name: &str| match name.trim() {
        "Z" | "z" | "UTC" | "utc" | "GMT" => Some(TimeZone::UTC),
        name => DateTimeParser::new().parse_time_zone(name).ok(),
    };
    let after_time = typed.find(':').or(typed.find(' ')).unwrap_or(typed.len());
    let starts = typed
        .match_indices([' ', '+', '-', 'Z', 'z'])
        .map(|(at, _)| at)
        .filter(|at| *at >= after_time);
    let mut splits = starts.filter_map(|at| Some((typed[..at].trim(), Some(zone(&typed[at..])?))));
    splits.next().unwrap_or((typed, None))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// At 09:00 on 31 December, an hour east of Greenwich.
    fn window(since: &str, until: &str) -> Result<[String; 2], ConfigError> {
        let flags = WindowFlags { since: Some(since.into()), until: Some(until.into()) };
        let window = flags.resolve_at(&"2026-12-31T09:00+01:00[+01:00]".parse().unwrap(), None)?;
        Ok([window.since, window.until].map(|time| humanize::moment(time)[8..16].into()))
    }

    #[test]
    fn times_are_local_unless_they_have_a_zone() {
        for (typed, utc) in [
            ("02:50", "31T01:50"),
            (" '2:50:00' ", "31T01:50"),
            ("23:50", "30T22:50"),
            ("02:50Z", "31T02:50"),
            ("02:50 UTC", "31T02:50"),
            ("02:50-03:00", "31T05:50"),
            ("02:50 +0530", "30T21:20"),
            ("2026-12-29", "28T23:00"),
            ("2026-12-29 02:50", "29T01:50"),
            ("2026-12-29T02:50:00.250Z", "29T02:50"),
            ("2026-12-29 02:50:00 UTC", "29T02:50"),
            ("Yesterday 14:00", "30T13:00"),
            ("today", "30T23:00"),
            ("2h", "31T06:00"),
            ("90 min ago", "31T06:30"),
            ("-1d", "30T08:00"),
            ("now", "31T08:00"),
        ] {
            assert_eq!(window(typed, "").unwrap()[0], utc, "{typed}");
        }
    }

    #[test]
    fn a_time_of_day_goes_by_the_other_end() {
        assert_eq!(window("23:50", "00:10").unwrap(), ["30T22:50", "30T23:10"]);
        assert_eq!(window("08:50", "09:10").unwrap(), ["31T07:50", "31T08:10"]);
        assert_eq!(window("2026-12-20 02:50", "03:10").unwrap(), ["20T01:50", "20T02:10"]);
        assert_eq!(window("02:50", "2026-12-20 03:10").unwrap(), ["20T01:50", "20T02:10"]);
    }

    #[test]
    fn a_mistake_gets_the_forms() {
        for typed in ["25:00", "3", "noon", "02:50 Nowhere/City", "2026-13-01"] {
            assert!(window(typed, "").unwrap_err().0.contains("such as 02:50"), "{typed}");
        }
        assert!(window("1h", "2h").unwrap_err().0.contains("swap them"));
    }

    proptest! {
        #![proptest_config(borehole_model::testing::seeded())]

        #[test]
        fn any_text_gives_a_window_or_a_fix(typed in "[0-9:TZ hé+-]{0,22}") {
            prop_assert!(window(&typed, "").err().is_none_or(|it| it.0.contains("such as")));
        }
    }
}
