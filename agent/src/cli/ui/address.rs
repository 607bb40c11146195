//! The query of a view's URL, which holds all of its state.

use borehole_analysis::analyze::region::Region;
use borehole_model::{humanize::moment, time::Window};
use serde::{Deserialize, Serialize};

use crate::cli::window::WindowFlags;

const MILLISECOND: u64 = 1_000_000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Address {
    /// These two are typed as for `--since` and `--until`.
    pub since: Option<String>,
    pub until: Option<String>,
    /// A search, or an id.
    pub q: Option<String>,
    /// A region of the heat map: milliseconds since the Unix epoch, and nanoseconds of latency.
    from: Option<u64>,
    to: Option<u64>,
    min: Option<u64>,
    max: Option<u64>,
}

impl Address {
    pub fn of_window(window: Window) -> Self {
        Self {
            since: Some(moment(window.since)),
            until: Some(moment(window.until)),
            ..Self::default()
        }
    }

    pub fn since(typed: &str) -> Self {
        Self { since: Some(typed.into()), ..Self::default() }
    }

    pub fn window(&self) -> WindowFlags {
        WindowFlags { since: self.since.clone(), until: self.until.clone() }
    }

    pub fn region(&self) -> Option<Region> {
        let [since, until] = [self.from?, self.to?]
            .map(|time| time.saturating_mul(MILLISECOND).min(Window::ALL.until));
        Some(Region {
            window: Window { since, until },
            latency: self.min.unwrap_or(0)..=self.max.unwrap_or(u64::MAX),
        })
    }

    /// A link to a view of the same time, with this search.
    pub fn link(&self, view: &str, search: Option<String>) -> String {
        let address = Self {
            since: self.since.clone(),
            until: self.until.clone(),
            q: search,
            ..Self::default()
        };
        format!("./{view}?{}", serde_urlencoded::to_string(address).unwrap_or_default())
    }
}
