//! Explains a region of the heat map: what its requests share that the others do not, and where
//! their time went.

use std::ops::RangeInclusive;

use borehole_model::{
    humanize::{counted, duration, percent},
    time::Window,
};

use super::{
    Analysis,
    contrast::{self, Description, Population},
    overview::Entry,
    request_log::Row,
    time_spent::Place,
};

const EXAMPLES: usize = 10;
/// A value is listed if this share of the region's requests have it.
const COMMON: f64 = 0.5;

pub struct Region {
    /// When the requests ended.
    pub window: Window,
    /// In nanoseconds.
    pub latency: RangeInclusive<u64>,
}

/// A value that most of the region's requests have.
pub struct SharedValue {
    pub field: &'static str,
    pub value: String,
    /// The shares of the requests that have it.
    pub inside: f64,
    pub outside: f64,
}

pub struct Explanation {
    pub sentence: String,
    /// The most telling first.
    pub shared: Vec<SharedValue>,
    pub time_spent: Vec<Place>,
    pub slowest: Vec<Entry>,
}

impl Region {
    fn holds(&self, end: u64, took: u64) -> bool {
        self.window.contains(end) && self.latency.contains(&took)
    }
}

impl Analysis {
    pub fn explain(&self, region: &Region) -> Explanation {
        let units: Vec<_> = self.requests().filter(|it| region.holds(it.end(), it.took)).collect();
        let (mut inside, outside): (Vec<Row>, Vec<Row>) =
            self.log.requests().partition(|row| region.holds(row.end, row.took as u64));
        // A row has only the mean of its requests, and the totals of the last second may not be written yet.
        if inside.is_empty() {
            inside.extend(units.iter().map(|unit| self.row_of(unit)));
        }
        let [those, others]: [Population; 2] = [&inside, &outside].map(|rows| {
            rows.iter()
                .map(|row| (contrast::values(&row.attributes, &self.labels), row.count))
                .collect()
        });
        let [count, rest] = [&those, &others].map(|it| it.weight(&Description::default()));
        let shared = those.shared_by(COMMON).into_iter().map(|term @ (field, value)| {
            let having = |population: &Population| population.weight(&Description(vec![term]));
            let (inside, outside) = (having(&those) / count, having(&others) / rest.max(1.0));
            SharedValue { field: field.name(), value: value.into(), inside, outside }
        });
        let mut shared: Vec<_> = shared.collect();
        shared.sort_by(|a, b| (b.inside - b.outside).total_cmp(&(a.inside - a.outside)));
        let time: f64 = inside.iter().map(|row| row.took * row.count).sum();
        let sentence = match those.contrast(&others) {
            _ if inside.is_empty() => "No request is in this region.".into(),
            description => format!(
                "The region has {}, or {} of all. They took {} on average. {}",
                counted(count.round() as u64, "request"),
                percent(count, count + rest),
                duration((time / count) as u64),
                match description.0.is_empty() {
                    true => "No attribute tells them from the others.".into(),
                    false =>
                        format!("Unlike the others, most are {}.", description.in_words("requests")),
                }
            ),
        };
        let (time_spent, slowest) = (self.time_spent(&units), self.slowest(&units, EXAMPLES));
        Explanation { sentence, shared, time_spent, slowest }
    }
}
