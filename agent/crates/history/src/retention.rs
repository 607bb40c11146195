//! Chooses the segment that goes when a history is full.

use crate::layout::{Class, Kind, Segment, space_for};

/// A full history divides its room in these proportions. Room that one kind leaves goes to the others.
fn share(kind: Kind) -> f64 {
    match kind {
        Kind::Requests(Class::Ordinary) => 30.0,
        Kind::Requests(Class::SlowOrFailed) => 10.0,
        Kind::Traces(Class::Ordinary) => 15.0,
        Kind::Traces(Class::SlowOrFailed) => 20.0,
        Kind::Stats => 10.0,
        // These two are small, and are to last for the whole age limit.
        Kind::Totals => 50.0,
        Kind::Findings => 5.0,
    }
}

/// The index of the oldest segment of the kind that is furthest over its share.
pub fn victim(closed: &[Segment]) -> Option<usize> {
    let of_kind = |kind| closed.iter().enumerate().filter(move |(_, it)| it.kind == kind);
    let oldest = |kind| of_kind(kind).min_by_key(|(_, it)| it.start);
    let fullness =
        |kind| of_kind(kind).map(|(_, it)| space_for(it.length)).sum::<u64>() as f64 / share(kind);
    let fullest = Kind::ALL.map(|kind| (fullness(kind), kind));
    let (index, chosen) = oldest(fullest.into_iter().max_by(|a, b| a.0.total_cmp(&b.0))?.1)?;
    // Slow and failed requests outlast the ordinary ones of their time, however many they are.
    let ordinary = match chosen.kind {
        Kind::Requests(Class::SlowOrFailed) => oldest(Kind::Requests(Class::Ordinary)),
        Kind::Traces(Class::SlowOrFailed) => oldest(Kind::Traces(Class::Ordinary)),
        _ => None,
    };
    Some(ordinary.filter(|(_, it)| it.start <= chosen.end).map_or(index, |(index, _)| index))
}
