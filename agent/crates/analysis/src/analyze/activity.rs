//! How much file work each host did over time, for requests and in the background.

use borehole_model::span::Attr;
use foldhash::HashMap;

use super::{
    estimate::Estimate,
    labels::{Label, Labels},
    store::Span,
};

const NARROWEST_BIN: u64 = 250_000_000;
const MAX_BINS: u64 = 4096;
const MAX_HOSTS: usize = 1024;
/// Moving this many bytes counts as one more call.
const BYTES_PER_CALL: f32 = 65_536.0;

#[derive(Clone, Copy, Default)]
pub struct Work {
    pub requests: f32,
    pub background: f32,
}

/// The background work that made a call.
#[derive(Clone, Copy)]
pub struct Cause {
    name: Label,
    is_one_object: bool,
}

impl Cause {
    pub fn of(outermost: &Span, labels: &mut Labels) -> Self {
        Self { name: labels.of(outermost.name), is_one_object: outermost.text(Attr::Key).is_some() }
    }

    /// How much like a call of this weight went on at the same time. Work on single objects is
    /// sampled object by object. Other work is sampled for seconds at a time, so what it stands
    /// for happened at other times.
    pub fn concurrent_weight(self, weight: f32) -> f32 {
        if self.is_one_object { weight } else { weight.min(1.0) }
    }
}

#[derive(Default)]
pub struct Effort {
    pub calls: Estimate,
    pub bytes: f64,
    pub work: f64,
}

pub struct Activity {
    start: u64,
    width: u64,
    bins: usize,
    hosts: HashMap<Label, Vec<Work>>,
    /// By host, and by the name of the background work's outermost span.
    pub background: HashMap<(Label, Label), Effort>,
}

impl Activity {
    pub fn new(start: u64, end: u64) -> Self {
        let width = ((end - start) / MAX_BINS).max(NARROWEST_BIN);
        let bins = ((end - start) / width) as usize + 1;
        Self { start, width, bins, hosts: HashMap::default(), background: HashMap::default() }
    }

    fn bins_of(&self, start: u64, end: u64) -> std::ops::RangeInclusive<usize> {
        let bin = |time: u64| {
            ((time.saturating_sub(self.start) / self.width) as usize).min(self.bins - 1)
        };
        bin(start)..=bin(end)
    }

    /// `cause` names the background work that made the call, if no request did.
    pub fn add(&mut self, host: Label, call: &Span, weight: f32, cause: Option<Cause>) {
        if weight == 0.0 || self.hosts.len() >= MAX_HOSTS && !self.hosts.contains_key(&host) {
            return;
        }
        let (range, bytes) =
            (self.bins_of(call.start, call.end()), call.number(Attr::Bytes).unwrap_or(0));
        let work = call.count() as f32 + bytes as f32 / BYTES_PER_CALL;
        let bins =
            &mut self.hosts.entry(host).or_insert_with(|| vec![Work::default(); self.bins])[range];
        let concurrent = cause.map_or(weight, |cause| cause.concurrent_weight(weight));
        let each = work * concurrent / bins.len() as f32;
        for bin in bins {
            *if cause.is_some() { &mut bin.background } else { &mut bin.requests } += each;
        }
        if let Some(cause) = cause {
            let effort = self.background.entry((host, cause.name)).or_default();
            effort.calls += Estimate::of(call.count(), weight);
            effort.bytes += bytes as f64 * f64::from(weight);
            effort.work += f64::from(work) * f64::from(weight);
        }
    }

    /// The share of a host's work that no request caused.
    pub fn background_share(&self, host: Label) -> f64 {
        let bins = self.hosts.get(&host).into_iter().flatten();
        let of_requests: f64 = bins.map(|bin| f64::from(bin.requests)).sum();
        let efforts = self.background.iter().filter(|((on, _), _)| *on == host);
        let background: f64 = efforts.map(|(_, effort)| effort.work).sum();
        background / (background + of_requests)
    }

    /// Work a second.
    pub fn during(&self, host: Label, start: u64, end: u64) -> Work {
        let Some(bins) = self.hosts.get(&host) else { return Work::default() };
        let bins = &bins[self.bins_of(start, end)];
        let seconds = bins.len() as f32 * self.width as f32 / 1e9;
        let rate = |part: fn(&Work) -> f32| bins.iter().map(part).sum::<f32>() / seconds;
        Work { requests: rate(|bin| bin.requests), background: rate(|bin| bin.background) }
    }
}
