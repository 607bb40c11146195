//! What changed for one operation, beyond noise.

use borehole_model::humanize::{duration, percent};

use super::summary::Operation;
use crate::analyze::{
    contrast::{Description, Field},
    estimate::Interval,
    mean::Mean,
};

/// A smaller change than this share is not worth a sentence, however certain it is.
const SMALLEST: f64 = 0.05;
/// Two runs of the same traffic differ by this much, however many requests they have.
const UNCHANGED: Interval = Interval { low: 0.98, high: 1.02 };
/// The tail varies much from one run to the next, so it has changed only by this factor.
const TAIL_CHANGE: f64 = 1.5;
const ENOUGH_VALUES: f64 = 5.0;

/// A change by a factor, and where the true factor lies.
#[derive(Clone, Copy)]
pub struct Ratio(pub f64, pub Interval);

impl Ratio {
    /// Nothing if noise can explain it.
    pub fn beyond_noise(self) -> Option<Self> {
        ((self.0 - 1.0).abs() >= SMALLEST && !self.1.overlaps(UNCHANGED)).then_some(self)
    }

    pub fn of_means(before: &Mean, after: &Mean) -> Option<Self> {
        let has_enough = before.effective_count().min(after.effective_count()) >= ENOUGH_VALUES;
        let ((change, Interval { low, high }), base) = (after.minus(before), before.value());
        let ratio = |change: f64| (1.0 + change / base).max(0.0);
        (has_enough && base > 0.0)
            .then(|| Self(ratio(change), Interval { low: ratio(low), high: ratio(high) }))?
            .beyond_noise()
    }

    fn of_logarithms(before: &Mean, after: &Mean) -> Option<Self> {
        let (change, Interval { low, high }) = after.minus(before);
        Self(change.exp(), Interval { low: low.exp(), high: high.exp() }).beyond_noise()
    }

    /// Such as `57% slower (+49% to +66%)`.
    pub fn in_words(self, [more, less]: [&str; 2]) -> String {
        let signed = |ratio: f64| format!("{:+.0}%", 100.0 * (ratio - 1.0));
        let bounds = match self.1.high {
            high if high < 1e6 => format!("{} to {}", signed(self.1.low), signed(high)),
            _ => format!("{} or more", signed(self.1.low)),
        };
        format!(
            "{} {} ({bounds})",
            percent((self.0 - 1.0).abs(), 1.0),
            if self.0 > 1.0 { more } else { less }
        )
    }
}

pub struct Comparison<'a> {
    pub name: &'a str,
    pub before: &'a Operation,
    pub after: &'a Operation,
}

impl<'a> Comparison<'a> {
    /// The change of its typical time, or else of its tail: the ratio, the figure, and its two values.
    fn latency(&self) -> Option<(Ratio, &'static str, [f64; 2])> {
        let sides = [self.before, self.after];
        sides.iter().all(|it| it.log_time.effective_count() >= ENOUGH_VALUES).then_some(())?;
        let typical = Ratio::of_logarithms(&self.before.log_time, &self.after.log_time);
        let typical =
            typical.map(|it| (it, "typical time", sides.map(|side| side.log_time.value().exp())));
        let ([old, new], [old_bounds, new_bounds]) =
            (sides.map(|it| it.quantile(0.99)), sides.map(|it| it.quantile_interval(0.99)));
        let tail = Ratio(new / old, new_bounds.divided_by(old_bounds));
        let is_certain = tail.1.low >= TAIL_CHANGE || tail.1.high <= 1.0 / TAIL_CHANGE;
        // The larger change is told.
        let is_larger = typical.is_none_or(|(it, ..)| tail.0.ln().abs() > 2.0 * it.0.ln().abs());
        (is_certain && is_larger).then_some((tail, "p99", [old, new])).or(typical)
    }

    pub fn latency_in_words(&self) -> Option<String> {
        let (ratio, figure, times) = self.latency()?;
        let ([old, new], change) =
            (times.map(|it| duration(it as u64)), ratio.in_words(["slower", "faster"]));
        let slower = self
            .slower_ones()
            .map(|it| format!(" The slower ones are {}.", it.in_words("requests")));
        Some(format!(
            "{} is {change}: its {figure} went from {old} to {new}.{}",
            self.name,
            slower.unwrap_or_default()
        ))
    }

    /// The time from which a request is slower than those before.
    pub fn threshold(&self) -> f64 {
        self.before.quantile(0.99).min(4.0 * self.before.quantile(0.5))
    }

    /// What the requests that are now slow share, and those before did not.
    pub fn slower_ones(&self) -> Option<Description<'a>> {
        self.latency().filter(|(ratio, ..)| ratio.0 > 1.0)?;
        let threshold = self.threshold();
        let slow = self.after.population(|kind| (kind.took - threshold).max(0.0));
        let mut shared = slow.contrast(&self.before.population(|_| 1.0));
        // A server that was started again has another name.
        shared.0.retain(|(field, _)| *field != Field::Node);
        Some(shared).filter(|shared| !shared.0.is_empty())
    }

    pub fn others_in_words(&self) -> impl Iterator<Item = String> {
        let (name, before, after) = (self.name, self.before, self.after);
        let (change, bounds) = after.errors.minus(&before.errors);
        let errors = (!bounds.overlaps(Interval::exact(0.0))).then(|| {
            let [old, new, low, high] = [before.errors.value(), after.errors.value(), bounds.low, bounds.high].map(|it| 100.0 * it);
            let word = if change > 0.0 { "more" } else { "less" };
            format!("{name} gets errors {word} often: {new:.1}% of the time, against {old:.1}% ({low:+.1} to {high:+.1} points).")
        });
        let rate = Ratio::of_logarithms(&before.log_rate, &after.log_rate).map(|ratio| {
            let [old, new] = [before, after].map(|it| it.log_rate.value().exp());
            format!(
                "{name} comes {}: {new:.1} times a second, against {old:.1}.",
                ratio.in_words(["more often", "less often"])
            )
        });
        let calls = [
            ("file calls", before.calls.file_calls, after.calls.file_calls),
            ("syncs", before.calls.syncs, after.calls.syncs),
        ];
        let calls = calls.into_iter().filter_map(move |(what, old, new)| {
            let is_new = old.effective_count() >= ENOUGH_VALUES
                && old.value() == 0.0
                && new.minus(&old).1.low > 0.0;
            let change = Ratio::of_means(&old, &new)
                .map(|it| it.in_words(["more", "fewer"]))
                .or(is_new.then(|| "more".into()))?;
            Some(format!(
                "{name} makes {change} {what}: {:.1} a request, against {:.1}.",
                new.value(),
                old.value()
            ))
        });
        errors.into_iter().chain(rate).chain(calls)
    }
}
