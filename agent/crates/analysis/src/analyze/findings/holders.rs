//! Follows a wait to its holder: the requests that had the resource meanwhile.

use borehole_model::humanize::{count, percent};

use super::{Context, harm::Harm, suspects::Victim};
use crate::analyze::{
    contrast::{Description, Field, Population},
    request_log::Row,
    time_set::{SECOND, TimeSet},
};

/// Holders have this share of the demand.
const MOST: f64 = 0.55;
/// The shortest calm time that can show that the holders were there before.
const CALM: f64 = 4.0 * SECOND;

pub struct Holders<'a> {
    pub description: Description<'a>,
    /// Of the demand of all requests.
    pub share: f64,
    pub count: f64,
    pub is_service: bool,
}

impl<'a> Holders<'a> {
    /// What the requests with most of the demand in these times share, and the `others` do not.
    /// `demand` is that of a whole row.
    pub fn find(
        context: &Context<'a>,
        times: &TimeSet,
        demand: impl Fn(&Row) -> f64,
        others: &Population<'a>,
    ) -> Option<Self> {
        Self::find_among(context, times, demand, others, &Description::default())
    }

    fn find_among(
        context: &Context<'a>,
        times: &TimeSet,
        demand: impl Fn(&Row) -> f64,
        others: &Population<'a>,
        among: &Description,
    ) -> Option<Self> {
        let rows = || context.rows_during(times);
        let demands =
            || rows().map(|row| (context.values(row), demand(row) * times.share_of(row.times())));
        let by_demand: Population = demands().collect();
        let suspected: Population = demands().filter(|(it, _)| among.covers(it)).collect();
        let mut description = suspected.contrast(others);
        description.0.retain(|(field, _)| *field != Field::Error);
        let own = || rows().filter(|row| description.covers(&context.values(row)));
        let share = by_demand.weight(&description) / by_demand.weight(&Description::default());
        let (count, is_service) =
            (own().map(|row| row.count).sum(), own().all(|row| row.is_service));
        (!description.0.is_empty() && share >= MOST).then_some(Self {
            description,
            share,
            count,
            is_service,
        })
    }

    /// Holders that are another tenant than the victims, and the harm to those bystanders.
    pub fn of_bystanders(
        context: &Context<'a>,
        victims: &[Victim<'a>],
        times: &TimeSet,
        demand: impl Fn(&Row) -> f64,
    ) -> Option<(Self, Harm<'a>)> {
        let by_demand: Population =
            context.rows_during(times).map(|row| (context.values(row), demand(row))).collect();
        let is_identity =
            |field: &Field| !matches!(field, Field::Node | Field::Error | Field::Prefix);
        let candidates =
            by_demand.shared_by(MOST).into_iter().filter(|(field, _)| is_identity(field));
        let judged = candidates.filter_map(|term| {
            let among = Description(vec![term]);
            let is_bystander = |it: &Victim| !among.covers(&context.values(&it.row));
            let harm = Harm::of(context, victims.iter().copied().filter(is_bystander));
            let holders =
                Self::find_among(context, times, &demand, &harm.population(context), &among)?;
            (harm.is_incident()
                && holders.is_a_tenant()
                && !holders.were_there_before(context, times, &demand))
            .then_some((holders, harm))
        });
        judged.max_by(|(a, _), (b, _)| a.description.0.len().cmp(&b.description.0.len()))
    }

    /// One application's uploads do not count as a neighbour of its downloads.
    fn is_a_tenant(&self) -> bool {
        let has = |field| self.description.get(field).is_some();
        let is_bulk = self.description.get(Field::Size).is_some_and(|size| size.ends_with("MiB"));
        self.is_service
            || [Field::User, Field::Client, Field::UserAgent, Field::Bucket].into_iter().any(has)
            || is_bulk
    }

    /// If they asked as much while nobody suffered, something else has changed.
    fn were_there_before(
        &self,
        context: &Context,
        times: &TimeSet,
        demand: impl Fn(&Row) -> f64,
    ) -> bool {
        let (mut during, mut outside, calm) = (0.0, 0.0, context.length() - times.total());
        for row in context
            .analysis
            .log
            .rows
            .iter()
            .filter(|row| self.description.covers(&context.values(row)))
        {
            let share = times.share_of(row.times());
            (during, outside) =
                (during + demand(row) * share, outside + demand(row) * (1.0 - share));
        }
        calm >= CALM.max(context.length() / 6.0) && outside / calm >= 0.7 * during / times.total()
    }

    /// Such as `40 s3.PutObject requests from 10.0.0.7 had 96% of`.
    pub fn in_words(&self) -> String {
        let (number, share) = (self.count.round() as u64, percent(self.share, 1.0));
        let noun = if number == 1 { "request" } else { "requests" };
        format!("{} {} had {share} of", count(number), self.description.in_words(noun))
    }

    pub fn subject(&self) -> String {
        self.description.subject().unwrap_or("(unknown)").into()
    }
}
