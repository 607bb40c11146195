//! Names that many spans share, held once each.

use borehole_model::{stats::program_of, usage};
use indexmap::IndexSet;

const MAX_LABELS: usize = 1 << 20;
const MAX_DETAILS: usize = MAX_LABELS / 8;
const MAX_LABEL_LENGTH: usize = 256;
const MAX_PROGRAM_LENGTH: usize = 96;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Label(u32);

impl Label {
    pub const NONE: Self = Self(0);
    /// Stands for every name past the limit.
    pub const OTHERS: Self = Self(1);
}

pub struct Labels(IndexSet<Box<str>, foldhash::fast::RandomState>);

impl Default for Labels {
    fn default() -> Self {
        Self(["".into(), usage::OTHERS.into()].into_iter().collect())
    }
}

impl Labels {
    pub fn find(&self, name: &str) -> Option<Label> {
        self.0.get_index_of(name).map(|index| Label(index as u32))
    }

    /// For names of which there can be no end, such as prefixes. They leave room for the others.
    pub fn of_detail(&mut self, name: &str) -> Label {
        match self.0.len() {
            _ if name.is_empty() => Label::NONE,
            0..MAX_DETAILS => self.of(name),
            _ => self.find(name).unwrap_or(Label::NONE),
        }
    }

    pub fn of_user_agent(&mut self, user_agent: &str) -> Label {
        let program = program_of(user_agent);
        self.of_detail(&program[..program.floor_char_boundary(MAX_PROGRAM_LENGTH)])
    }

    pub fn of(&mut self, name: &str) -> Label {
        let name = &name[..name.floor_char_boundary(MAX_LABEL_LENGTH)];
        match self.0.get_index_of(name) {
            Some(index) => Label(index as u32),
            None if self.0.len() >= MAX_LABELS => Label::OTHERS,
            None => Label(self.0.insert_full(name.into()).0 as u32),
        }
    }
}

impl std::ops::Index<Label> for Labels {
    type Output = str;

    fn index(&self, label: Label) -> &str {
        &self.0[label.0 as usize]
    }
}
