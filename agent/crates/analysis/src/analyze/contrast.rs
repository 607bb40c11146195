//! Finds what some requests share that the rest do not: the shortest description that covers most
//! of them, and little else.

use foldhash::HashMap;

use super::{labels::Labels, request_log::Attributes};

/// A term has to cover this share of the requests.
const COVERAGE: f64 = 0.7;
/// It has to cover a share of the rest that is smaller by this much.
const MARGIN: f64 = 0.3;
const SIZES: [&str; 8] = [
    "under 64 KiB",
    "64 to 256 KiB",
    "256 KiB to 1 MiB",
    "1 to 4 MiB",
    "4 to 16 MiB",
    "16 to 64 MiB",
    "64 to 256 MiB",
    "over 256 MiB",
];

/// In the order in which a sentence gives them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Field {
    Operation,
    Size,
    Node,
    Bucket,
    Prefix,
    User,
    Client,
    UserAgent,
    Error,
}

const FIELDS: [Field; 9] = {
    use Field::*;
    [Operation, Size, Node, Bucket, Prefix, User, Client, UserAgent, Error]
};

impl Field {
    pub fn name(self) -> &'static str {
        ["operation", "size", "node", "bucket", "prefix", "user", "client", "user agent", "error"]
            [self as usize]
    }
}

/// A request's value for each field. An empty one is unknown.
pub type Values<'a> = [&'a str; FIELDS.len()];

pub fn values<'a>(it: &Attributes, labels: &'a Labels) -> Values<'a> {
    let [operation, host, bucket, prefix, user, client, user_agent, error] =
        [it.operation, it.host, it.bucket, it.prefix, it.user, it.client, it.user_agent, it.error]
            .map(|label| &labels[label]);
    let size = SIZES[usize::from(it.size).min(SIZES.len() - 1)];
    [operation, size, host, bucket, prefix, user, client, user_agent, error]
}

/// Requests, each kind with a weight.
#[derive(Default)]
pub struct Population<'a>(HashMap<Values<'a>, f64>);

impl<'a> FromIterator<(Values<'a>, f64)> for Population<'a> {
    fn from_iter<I: IntoIterator<Item = (Values<'a>, f64)>>(all: I) -> Self {
        let mut population = Self::default();
        all.into_iter().for_each(|(it, weight)| *population.0.entry(it).or_default() += weight);
        population
    }
}

impl<'a> Population<'a> {
    pub fn weight(&self, description: &Description) -> f64 {
        let covered = self.0.iter().filter(|(it, _)| description.covers(it));
        covered.fold(0.0, |sum, (_, weight)| sum + weight)
    }

    /// The share of those that `within` covers that also have this term.
    fn share(&self, (field, value): Term, within: &Description) -> f64 {
        let having =
            self.0.iter().filter(|(it, _)| within.covers(it) && it[field as usize] == value);
        having.map(|(_, weight)| weight).sum::<f64>() / self.weight(within).max(f64::MIN_POSITIVE)
    }

    /// For each field, the value that most of them have, if there is one.
    pub fn common(&self) -> Vec<Term<'a>> {
        self.shared_by(COVERAGE)
    }

    /// The same, for a share of them that is over a half.
    pub fn shared_by(&self, share: f64) -> Vec<Term<'a>> {
        let least = share * self.weight(&Description::default());
        let top = |field: Field| {
            let mut weights = HashMap::<_, f64>::default();
            self.0
                .iter()
                .for_each(|(it, weight)| *weights.entry(it[field as usize]).or_default() += weight);
            let (value, _) =
                weights.into_iter().find(|(_, weight)| *weight >= least && least > 0.0)?;
            (!value.is_empty()).then_some((field, value))
        };
        FIELDS.into_iter().filter_map(top).collect()
    }

    /// What these share and the `rest` do not. Terms that are as good as each other are all given.
    pub fn contrast(&self, rest: &Self) -> Description<'a> {
        let (mut found, mut candidates) = (Description::default(), self.common());
        // A term can tell them apart only among those that earlier terms have left.
        while rest.weight(&found) > 0.0 {
            let is_telling =
                |term: &mut Term| self.share(*term, &found) - rest.share(*term, &found) >= MARGIN;
            let telling: Vec<_> = candidates.extract_if(.., is_telling).collect();
            if telling.is_empty() {
                break;
            }
            found.0.extend(telling);
        }
        found.0.sort_unstable();
        found
    }
}

pub type Term<'a> = (Field, &'a str);

/// Terms that all hold.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Description<'a>(pub Vec<Term<'a>>);

impl<'a> Description<'a> {
    pub fn covers(&self, values: &Values) -> bool {
        self.0.iter().all(|(field, value)| values[*field as usize] == *value)
    }

    pub fn get(&self, field: Field) -> Option<&'a str> {
        self.0.iter().find(|(own, _)| *own == field).map(|(_, value)| *value)
    }

    /// The one name that says best whose requests they are.
    pub fn subject(&self) -> Option<&'a str> {
        use Field::*;
        [User, Client, Bucket, Prefix, UserAgent, Node, Operation]
            .into_iter()
            .find_map(|it| self.get(it))
    }

    /// Such as `s3.PutObject requests of 1 to 4 MiB from 10.0.0.7`. `noun` is `request` or `requests`.
    pub fn in_words(&self, noun: &str) -> String {
        let mut words = self.get(Field::Operation).map_or(noun.into(), |it| format!("{it} {noun}"));
        for (field, value) in &self.0 {
            words += &match field {
                Field::Operation => String::new(),
                Field::Size => format!(" of {value}"),
                Field::Node => format!(" on {value}"),
                Field::Bucket => format!(" in the bucket {value}"),
                Field::Prefix => format!(" under {value}"),
                Field::User => format!(" by {value}"),
                Field::Client => format!(" from {value}"),
                Field::UserAgent => format!(" with the user agent {value}"),
                Field::Error => format!(" that got {value}"),
            };
        }
        words
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn population(kinds: &[(&'static str, &'static str, f64)]) -> Population<'static> {
        let values = |operation, client| [operation, "", "", "b", "", "", client, "", ""];
        kinds
            .iter()
            .map(|(operation, client, count)| (values(*operation, *client), *count))
            .collect()
    }

    #[test]
    fn a_description_has_what_tells_them_apart_and_not_what_all_have() {
        let rest = population(&[("Put", "a", 50.0), ("Get", "a", 50.0)]);
        let words = |bad: &[_]| population(bad).contrast(&rest).in_words("requests");
        assert_eq!(words(&[("Put", "z", 5.0), ("Get", "z", 5.0)]), "requests from z");
        assert_eq!(words(&[("Put", "a", 9.0), ("Get", "a", 1.0)]), "Put requests");
        assert_eq!(words(&[("Put", "a", 5.0), ("Get", "a", 5.0)]), "requests");
    }

    #[test]
    fn two_terms_are_found_where_neither_is_enough() {
        let rest = population(&[("Put", "a", 20.0), ("Get", "z", 80.0)]);
        let found = population(&[("Put", "z", 5.0)]).contrast(&rest);
        assert_eq!(found.in_words("requests"), "Put requests from z");
    }
}
