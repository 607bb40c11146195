//! What the pages are drawn from. The last analysis is kept, so that going from view to view is quick.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use borehole_analysis::{
    analyze::{Analysis, filter::Filter, overview::Overview},
    present::waterfall::Waterfall,
};
use borehole_history::Detail;
use borehole_model::{request_row::RequestRow, time::Window};

use super::address::Address;
use crate::{
    cli::{
        analyze::InputFlags,
        show::{self, Found},
        source::Source,
        window::WindowFlags,
    },
    config::ConfigError,
};

/// A history grows, so its analysis is used again only for this long.
const FRESH: Duration = Duration::from_secs(10);
pub const MAX_ROWS: usize = 200;

pub struct Analyzed {
    pub analysis: Analysis,
    pub overview: Overview,
}

pub struct Data {
    input: InputFlags,
    /// For a URL that names no time.
    usual: WindowFlags,
    pub is_history: bool,
    pub name: String,
    last: Option<(WindowFlags, Instant, Arc<Analyzed>)>,
}

impl Data {
    /// It reads the first view, so that a mistake is found before anything is served.
    pub fn open(input: InputFlags, usual: WindowFlags) -> Result<Self> {
        let history = input.history()?;
        let name = history.as_ref().map_or_else(|| input.file_names(), Source::name);
        let mut data = Self { input, usual, is_history: history.is_some(), name, last: None };
        data.analyze(&Address::default())?;
        Ok(data)
    }

    fn flags(&self, address: &Address) -> WindowFlags {
        Some(address.window())
            .filter(|it| *it != WindowFlags::default())
            .unwrap_or_else(|| self.usual.clone())
    }

    fn window(&self, address: &Address) -> Result<Window, ConfigError> {
        self.flags(address).resolve(self.input.usual_length())
    }

    /// The agents are found anew each time, since they come and go.
    pub fn history(&self) -> Result<Option<Source>> {
        self.input.history()
    }

    pub fn analyze(&mut self, address: &Address) -> Result<Arc<Analyzed>> {
        let flags = self.flags(address);
        self.last
            .take_if(|(of, made, _)| *of != flags || self.is_history && made.elapsed() > FRESH);
        if let Some((.., analyzed)) = &self.last {
            return Ok(analyzed.clone());
        }
        let (window, history) = (self.window(address)?, self.history()?);
        let analysis = self.input.analyze(history.as_ref(), window, Detail::Overview)?;
        let mut overview = analysis.overview();
        overview.warnings.extend(history.iter().flat_map(Source::take_warnings));
        Ok(self
            .last
            .insert((flags, Instant::now(), Analyzed { analysis, overview }.into()))
            .2
            .clone())
    }

    /// The latest first, and what the answer lacks.
    pub fn search(
        &mut self,
        address: &Address,
        typed: &str,
    ) -> Result<(Vec<RequestRow<'static>>, Vec<String>)> {
        let invalid = |fix| ConfigError(format!("invalid search: {fix}"));
        if let Some(history) = self.history()? {
            Filter::for_rows(typed).map_err(invalid)?;
            let rows = history.latest_rows(typed, self.window(address)?, MAX_ROWS)?;
            return Ok((rows.into_iter().rev().collect(), history.take_warnings()));
        }
        let Analyzed { analysis, .. } = &*self.analyze(address)?;
        let units = analysis.select(&typed.parse().map_err(invalid)?);
        Ok((analysis.rows(units.into_iter().rev().take(MAX_ROWS)), Vec::new()))
    }

    pub fn find(&mut self, address: &Address, id: &str) -> Result<Option<Found>> {
        if let Some(history) = self.history()? {
            return show::find(&history, id);
        }
        let Analyzed { analysis, overview } = &*self.analyze(address)?;
        let units = analysis.select(&Filter::with_word(id));
        let mut rows = analysis.rows(units.into_iter().take(MAX_ROWS));
        rows.retain(|row| {
            [&row.request_id, &row.trace_id].iter().any(|it| it.eq_ignore_ascii_case(id))
        });
        let trace_id = rows.first().map_or(id, |row| &row.trace_id);
        Ok(Waterfall::of_trace(analysis, trace_id).map(|waterfall| {
            let findings = overview
                .findings
                .iter()
                .filter(|it| waterfall.window.overlaps([it.start_unix_ns, it.end_unix_ns]));
            Found {
                findings: findings.cloned().collect(),
                waterfall: Some(waterfall),
                rows,
                ..Found::default()
            }
        }))
    }
}
