//! What is on the screen, and what each key does to it.

use borehole_model::humanize::time_of_day;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use crate::{
    analyze::{
        Analysis, count_of,
        drives::Example,
        estimate::Estimate,
        filter::{Filter, Pattern, Term},
        groups::{Dimension, DriveFigures, Group, Period},
        overview::{Entry, Overview},
    },
    present::waterfall::{Row, Waterfall},
};

const SLOWEST: usize = 500;
const PERIODS: usize = 60;
const MAX_SEARCH_LENGTH: usize = 500;

#[derive(Clone, Copy, PartialEq)]
pub enum Tab {
    Findings,
    Operations,
    Breakdown,
    Timeline,
    Slowest,
    Changes,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Breakdown {
    By(Dimension),
    Drive,
    Background,
}

pub const BREAKDOWNS: [Breakdown; 6] = [
    Breakdown::By(Dimension::Bucket),
    Breakdown::By(Dimension::Client),
    Breakdown::By(Dimension::User),
    Breakdown::Drive,
    Breakdown::By(Dimension::Node),
    Breakdown::Background,
];

/// The figures for the units that pass the filter.
#[derive(Default)]
pub struct View {
    pub matches: Estimate,
    /// For each of [`Dimension::ALL`].
    pub groups: [Vec<Group>; 5],
    pub timeline: Vec<Period>,
    pub slowest: Vec<Entry>,
}

/// A place in a list. Drawing keeps it within the list and on the screen.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    pub selected: usize,
    pub first_shown: usize,
    pub page: usize,
}

pub struct OpenTrace {
    pub waterfall: Waterfall,
    pub only_critical: bool,
    /// The last row, which stands for the totals. Enter lists them.
    totals: Option<Row>,
    pub cursor: Cursor,
    /// Present while the selected span's attributes fill the screen.
    pub attributes: Option<Cursor>,
}

impl OpenTrace {
    pub fn rows(&self) -> Vec<&Row> {
        self.waterfall
            .rows
            .iter()
            .chain(&self.totals)
            .filter(|row| row.is_critical || !self.only_critical)
            .collect()
    }
}

pub struct State<'a> {
    analysis: &'a Analysis,
    pub overview: &'a Overview,
    pub view: View,
    pub tab: Tab,
    pub breakdown: usize,
    cursors: [Cursor; 6],
    pub trace: Option<OpenTrace>,
    /// Each step of narrowing: its words, its terms, and the tab that it was taken from.
    pub filters: Vec<(String, Vec<Term>, Tab)>,
    pub is_stale: bool,
    pub typing: Option<String>,
    pub mistake: Option<String>,
    pub has_quit: bool,
}

impl<'a> State<'a> {
    pub fn new(analysis: &'a Analysis, overview: &'a Overview) -> Self {
        Self {
            analysis,
            overview,
            view: View::default(),
            tab: Tab::Findings,
            breakdown: 0,
            cursors: Default::default(),
            trace: None,
            filters: Vec::new(),
            is_stale: true,
            typing: None,
            mistake: None,
            has_quit: false,
        }
    }

    pub fn tabs(&self) -> &'static [Tab] {
        use Tab::*;
        let all = &[Findings, Operations, Breakdown, Timeline, Slowest, Changes];
        if self.overview.changes.is_some() { all } else { &all[..5] }
    }

    pub fn drives(&self) -> &[DriveFigures] {
        &self.overview.drives
    }

    /// The list that the keys move in.
    pub fn cursor(&mut self) -> &mut Cursor {
        match &mut self.trace {
            Some(OpenTrace { attributes: Some(cursor), .. } | OpenTrace { cursor, .. }) => cursor,
            None => &mut self.cursors[self.tab as usize],
        }
    }

    pub fn selected(&self) -> usize {
        self.trace.as_ref().map_or(self.cursors[self.tab as usize], |trace| trace.cursor).selected
    }

    /// Does the slow part of a change of filter, once the screen has said so. Returns whether it did.
    pub fn apply_filter(&mut self) -> bool {
        if self.is_stale {
            let terms = self.filters.iter().flat_map(|(_, terms, _)| terms.clone());
            let units = self.analysis.select(&Filter(terms.collect()));
            self.view = View {
                matches: count_of(units.iter().copied()),
                groups: Dimension::ALL.map(|by| self.analysis.groups(&units, by)),
                timeline: self.analysis.timeline(&units, PERIODS),
                slowest: self.analysis.slowest(&units, SLOWEST),
            };
        }
        std::mem::take(&mut self.is_stale)
    }

    pub fn press(&mut self, key: KeyEvent) {
        self.mistake = None;
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return self.has_quit = key.code == KeyCode::Char('c');
        }
        if let Some(typed) = self.typing.take() {
            return self.edit(typed, key.code);
        }
        let (tabs, cursor) = (self.tabs(), *self.cursor());
        let (selected, page) = (cursor.selected, cursor.page.max(1));
        match key.code {
            KeyCode::Char('q') => self.has_quit = true,
            KeyCode::Up | KeyCode::Char('k') => self.cursor().selected = selected.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => self.cursor().selected = selected + 1,
            KeyCode::PageUp => self.cursor().selected = selected.saturating_sub(page),
            KeyCode::PageDown | KeyCode::Char(' ') => self.cursor().selected = selected + page,
            KeyCode::Home | KeyCode::Char('g') => self.cursor().selected = 0,
            KeyCode::End | KeyCode::Char('G') => self.cursor().selected = usize::MAX / 2,
            KeyCode::Enter => _ = self.enter(),
            KeyCode::Esc | KeyCode::Backspace => self.back(),
            KeyCode::Char('/') => self.typing = Some(String::new()),
            KeyCode::Char('c') if let Some(trace) = &mut self.trace => {
                (trace.only_critical, trace.cursor) = (!trace.only_critical, Cursor::default());
            }
            KeyCode::Left | KeyCode::Right
                if self.tab == Tab::Breakdown && self.trace.is_none() =>
            {
                let step = if key.code == KeyCode::Right { 1 } else { BREAKDOWNS.len() - 1 };
                self.breakdown = (self.breakdown + step) % BREAKDOWNS.len();
                *self.cursor() = Cursor::default();
            }
            KeyCode::Tab => self.show(tabs[(self.tab as usize + 1) % tabs.len()]),
            KeyCode::BackTab => self.show(tabs[(self.tab as usize + tabs.len() - 1) % tabs.len()]),
            KeyCode::Char(digit @ '1'..='9')
                if let Some(tab) = tabs.get(digit as usize - '1' as usize) =>
            {
                self.show(*tab)
            }
            _ => {}
        }
    }

    fn edit(&mut self, mut typed: String, code: KeyCode) {
        match (code, typed.parse()) {
            (KeyCode::Esc, _) => return,
            (KeyCode::Enter, Ok(Filter(terms))) if terms.is_empty() => return,
            (KeyCode::Enter, Ok(Filter(terms))) => {
                let has_figures =
                    matches!(self.tab, Tab::Operations | Tab::Breakdown | Tab::Timeline);
                return self.narrow(
                    typed,
                    terms,
                    if has_figures { self.tab } else { Tab::Slowest },
                );
            }
            (KeyCode::Enter, Err(mistake)) => self.mistake = Some(mistake),
            (KeyCode::Backspace, _) => _ = typed.pop(),
            (KeyCode::Char(character), _) if typed.len() < MAX_SEARCH_LENGTH => {
                typed.push(character)
            }
            _ => {}
        }
        self.typing = Some(typed);
    }

    fn show(&mut self, tab: Tab) {
        (self.tab, self.trace) = (tab, None);
    }

    fn narrow(&mut self, words: String, terms: Vec<Term>, tab: Tab) {
        self.filters.push((words, terms, self.tab));
        (self.is_stale, self.cursors[Tab::Slowest as usize]) = (true, Cursor::default());
        self.show(tab);
    }

    fn back(&mut self) {
        match &mut self.trace {
            Some(trace) if trace.attributes.is_some() => trace.attributes = None,
            Some(_) => self.trace = None,
            None if let Some((.., tab)) = self.filters.pop() => {
                (self.tab, self.is_stale) = (tab, true)
            }
            None => {}
        }
    }

    fn enter(&mut self) -> Option<()> {
        if let Some(trace) = &mut self.trace {
            trace.attributes = trace.attributes.xor(Some(Cursor::default()));
            return Some(());
        }
        let selected = self.selected();
        let named = |dimension: Dimension, groups: &[Group]| {
            let name = groups.get(selected)?.name.clone();
            Some((
                format!("{}:={name}", dimension.name()),
                vec![Term::Named(dimension, Pattern::Whole(name))],
            ))
        };
        let (words, terms) = match (self.tab, BREAKDOWNS[self.breakdown]) {
            (Tab::Findings, _) => return self.open(self.overview.findings.get(selected)?.example?),
            (Tab::Slowest, _) => return self.open(self.view.slowest.get(selected)?.example),
            (Tab::Changes, _) => return None,
            (Tab::Operations, _) => named(Dimension::Operation, &self.view.groups[0])?,
            (Tab::Breakdown, Breakdown::By(by)) => named(by, &self.view.groups[by as usize])?,
            (Tab::Breakdown, Breakdown::Background) => {
                let (words, terms) = named(Dimension::Operation, &self.overview.background)?;
                (format!("is:background {words}"), [terms, vec![Term::Background]].concat())
            }
            (Tab::Breakdown, Breakdown::Drive) => {
                let name = self.drives().get(selected)?.name.clone();
                (format!("drive:={name}"), vec![Term::Drive(Pattern::Whole(name))])
            }
            (Tab::Timeline, _) => {
                let Period { start_unix_ns: start, length_ns, .. } =
                    *self.view.timeline.get(selected)?;
                (
                    format!("from {}", time_of_day(start)),
                    vec![Term::StartsIn(start..start.saturating_add(length_ns))],
                )
            }
        };
        self.narrow(words, terms, Tab::Slowest);
        Some(())
    }

    fn open(&mut self, example: Example) -> Option<()> {
        let waterfall = Waterfall::new(self.analysis, example);
        self.trace = Some(OpenTrace {
            totals: waterfall.folded_totals(),
            waterfall,
            only_critical: false,
            cursor: Cursor::default(),
            attributes: None,
        });
        Some(())
    }
}
