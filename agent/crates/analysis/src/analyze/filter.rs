//! The search language: `operation:put bucket:=photos min:100ms is:error cat.jpg`.

use std::{ops::RangeInclusive, str::FromStr};

use borehole_model::{request_row::RequestRow, text};
use foldhash::HashMap;

use super::{Analysis, Unit, groups::Dimension, index::Role, store::Value};

pub const HELP: &str =
    "words, operation: bucket: client: user: drive: node: status: min:50ms is:error";

/// Part of a name in any case, or after `=` all of it.
#[derive(Clone, Debug, PartialEq)]
pub enum Pattern {
    Part(String),
    Whole(String),
}

impl Pattern {
    fn matches(&self, name: &str) -> bool {
        match self {
            Self::Part(part) => has_part(name, part),
            Self::Whole(whole) => name == whole,
        }
    }
}

/// `part` is in lower case. Most names are too, and need no copy.
fn has_part(name: &str, part: &str) -> bool {
    let may_change = || name.bytes().any(|byte| byte.is_ascii_uppercase() || !byte.is_ascii());
    name.contains(part) || may_change() && name.to_lowercase().contains(part)
}

#[derive(Clone, Debug, PartialEq)]
pub enum Term {
    Named(Dimension, Pattern),
    Tenant(Pattern),
    Status(RangeInclusive<u16>),
    /// It has failed, or was refused with a 4xx.
    Error,
    /// The drive that has most of a unit's critical path.
    Drive(Pattern),
    AtLeast(u64),
    StartsIn(std::ops::Range<u64>),
    Failed,
    Background,
    LongRunning,
    /// In a name, an attribute or the id of any span of the unit.
    Word(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Filter(pub Vec<Term>);

impl FromStr for Filter {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let mut quoted = false;
        let words = typed.split(|c: char| {
            quoted ^= c == '"';
            c.is_whitespace() && !quoted
        });
        words.filter(|word| !word.is_empty()).map(term).collect::<Result<_, _>>().map(Self)
    }
}

fn term(word: &str) -> Result<Term, String> {
    let (field, value) = word.split_once(':').unwrap_or(("", word));
    let pattern = match value.strip_prefix('=') {
        Some(whole) => Pattern::Whole(text::unquote(whole).into()),
        None => Pattern::Part(text::unquote(value).to_lowercase()),
    };
    let field = field.to_lowercase();
    let named = Dimension::ALL.into_iter().find(|dimension| dimension.name() == field);
    Ok(match (field.as_str(), text::fold(value).as_str()) {
        _ if let Some(dimension) = named => Term::Named(dimension, pattern),
        ("op", _) => Term::Named(Dimension::Operation, pattern),
        ("drive", _) => Term::Drive(pattern),
        ("min", _) => Term::AtLeast(text::duration(value)?.as_nanos() as u64),
        ("tenant", _) => Term::Tenant(pattern),
        ("status", typed) => {
            Term::Status(statuses(typed).ok_or("give a status such as 403 or 4xx")?)
        }
        ("is", "error" | "errors") => Term::Error,
        ("is", "failed") => Term::Failed,
        ("is", "background") => Term::Background,
        ("is", "longrunning") => Term::LongRunning,
        ("is", _) => return Err("use is:error, is:failed, is:background or is:long-running".into()),
        _ => Term::Word(text::unquote(word).to_lowercase()),
    })
}

fn statuses(typed: &str) -> Option<RangeInclusive<u16>> {
    let [lowest, highest] = ["0", "9"].map(|digit| typed.replace('x', digit).parse().ok());
    Some(lowest?..=highest?).filter(|_| typed.len() == 3)
}

impl Filter {
    pub fn with_word(word: &str) -> Self {
        Self(vec![Term::Word(word.to_lowercase())])
    }

    /// Reads a search of the history's rows, which know nothing of drives or background work.
    pub fn for_rows(typed: &str) -> Result<Self, String> {
        let filter: Self = typed.parse()?;
        match filter.0.iter().any(|it| matches!(it, Term::Drive(_) | Term::Background | Term::LongRunning)) {
            true => Err("drive:, is:background and is:long-running need traces; search for them in `borehole analyze`".into()),
            false => Ok(filter),
        }
    }

    pub fn matches(&self, row: &RequestRow) -> bool {
        self.0.iter().all(|term| match term {
            Term::Named(dimension, pattern) => {
                let names = [&row.operation, &row.bucket, &row.client, &row.user, &row.node];
                pattern.matches(names[*dimension as usize])
            }
            Term::Tenant(pattern) => pattern.matches(&row.tenant),
            Term::Status(statuses) => statuses.contains(&row.status),
            Term::Error => row.is_error(),
            Term::Failed => row.failed,
            Term::AtLeast(length) => row.duration_ns >= *length,
            Term::StartsIn(period) => period.contains(&row.start_unix_ns),
            Term::Word(word) => {
                row.texts().iter().any(|text| has_part(text, word))
                    || word.contains('/') && has_part(&row.object(), word)
            }
            Term::Drive(_) | Term::Background | Term::LongRunning => false,
        })
    }
}

impl Analysis {
    /// Requests, unless the filter asks for other units. With no requests, background work.
    pub fn select(&self, Filter(terms): &Filter) -> Vec<&Unit> {
        let background =
            terms.contains(&Term::Background) || !self.units.iter().any(Unit::is_served);
        let long_running = terms.contains(&Term::LongRunning);
        let is_wanted = |unit: &&Unit| match (long_running, background) {
            (true, _) => unit.role == Role::LongRunning,
            (_, true) => matches!(unit.role, Role::Background | Role::Unattributed),
            _ => unit.is_served(),
        };
        let mut units: Vec<_> = self.units.iter().filter(is_wanted).collect();
        let mut words = Vec::new();
        for term in terms {
            match term {
                Term::Named(dimension, pattern) => {
                    let mut known = HashMap::default();
                    units.retain(|unit| {
                        let label = dimension.of(unit);
                        *known.entry(label).or_insert_with(|| pattern.matches(&self.labels[label]))
                    });
                }
                Term::Drive(pattern) => {
                    let drives = self.drives.iter().map(|(id, _)| id);
                    let drives: Vec<_> =
                        drives.filter(|id| pattern.matches(&self.drive_name(*id))).collect();
                    units.retain(|unit| {
                        unit.drive.is_some_and(|id| drives.binary_search(&id).is_ok())
                    });
                }
                Term::AtLeast(length) => units.retain(|unit| unit.took >= *length),
                Term::StartsIn(period) => units.retain(|unit| period.contains(&unit.start)),
                Term::Tenant(pattern) => units.retain(|unit| {
                    let tenant = self.tenants.of(&self.labels[unit.attributes.user]);
                    pattern.matches(tenant.unwrap_or_default())
                }),
                Term::Status(statuses) => {
                    units.retain(|it| statuses.contains(&it.attributes.status))
                }
                Term::Error => units.retain(|unit| unit.attributes.is_error()),
                Term::Failed => units.retain(|unit| unit.attributes.failed),
                Term::Background | Term::LongRunning => {}
                Term::Word(word) => words.push(word.as_str()),
            }
        }
        if !words.is_empty() {
            self.keep_those_with(&words, &mut units);
        }
        units
    }

    fn keep_those_with(&self, words: &[&str], units: &mut Vec<&Unit>) {
        let (mut reader, mut text) = (self.store.reader(), String::new());
        units.retain(|unit| {
            use std::fmt::Write;
            let tree = reader.tree(unit.trace);
            text.clear();
            let _ = write!(text, "{}", self.store.id(unit.trace));
            for span in tree.from(unit.node as usize).map(|index| &tree[index]) {
                text.extend(["\n", span.name]);
                for (_, value) in &span.attributes {
                    if let Value::Text(value) = value {
                        text.extend(["\n", value]);
                    }
                }
            }
            let text = text.to_lowercase();
            words.iter().all(|word| text.contains(word))
        });
    }
}
