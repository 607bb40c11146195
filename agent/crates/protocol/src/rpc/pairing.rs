//! Holds requests until their replies come, in any order.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::{Range, RangeBounds},
    time::Duration,
};

use borehole_model::{event::Task, span::Incomplete, time::KernelTime};

use crate::call::{Call, Outcome, Step};

const MAX_OPEN: usize = 4096;
const MAX_EARLY: usize = 64;
const EARLY_REPLY_TIMEOUT: Duration = Duration::from_secs(5);

/// A stream, and a call's id within it.
pub type Key = (u32, u64);

pub fn on_stream(stream: u32) -> impl RangeBounds<Key> + Clone {
    (stream, 0)..=(stream, u64::MAX)
}

/// The start of a reply, not yet understood.
pub struct Answer {
    pub stream: u32,
    pub message: Vec<u8>,
    pub length: u64,
    pub time: KernelTime,
    pub task: Task,
}

pub struct Open<T> {
    /// One request can carry several calls.
    numbers: Range<u64>,
    pub start: KernelTime,
    pub response_bytes: u64,
    pub more_request_bytes: u64,
    /// What is needed to read its reply.
    pub state: T,
}

pub struct Pairing<T> {
    pub open: BTreeMap<Key, Open<T>>,
    /// A reply can be reported before the call that sent its request has returned.
    early: VecDeque<Answer>,
}

impl<T> Default for Pairing<T> {
    fn default() -> Self {
        Self { open: BTreeMap::new(), early: VecDeque::new() }
    }
}

/// Where steps go, and the count of a connection's calls.
pub struct Steps<'a> {
    pub out: &'a mut Vec<Step>,
    pub calls: &'a mut u64,
}

impl Steps<'_> {
    pub fn begin(&mut self, call: Call) -> u64 {
        *self.calls += 1;
        self.out.push(Step::Began(*self.calls, call.into()));
        *self.calls
    }
}

impl<T> Pairing<T> {
    pub fn memory(&self) -> usize {
        self.early.iter().map(|answer| answer.message.len()).sum::<usize>()
            + self.open.len() * size_of::<Open<T>>()
    }

    /// Returns the replies that came early, and may be this request's.
    pub fn begin(
        &mut self,
        key: Key,
        calls: Vec<Call>,
        state: T,
        steps: &mut Steps,
    ) -> Vec<Answer> {
        let Some(start) = calls.first().map(|call| call.start) else { return Vec::new() };
        self.end(key, Outcome::unseen(Incomplete::ResponseUnseen, start), steps);
        if self.open.len() >= MAX_OPEN
            && let Some((&oldest, _)) = self.open.iter().min_by_key(|(_, open)| open.start)
        {
            self.end(oldest, Outcome::unseen(Incomplete::TooManyPipelined, start), steps);
        }
        let first = *steps.calls + 1;
        calls.into_iter().for_each(|call| _ = steps.begin(call));
        let numbers = first..*steps.calls + 1;
        self.open
            .insert(key, Open { numbers, start, response_bytes: 0, more_request_bytes: 0, state });
        let (later, others) = std::mem::take(&mut self.early)
            .into_iter()
            .partition::<VecDeque<_>, _>(|answer| answer.stream == key.0 && answer.time >= start);
        self.early = others;
        later.into()
    }

    pub fn hold(&mut self, answer: Answer, steps: &mut Steps) {
        if self.early.len() >= MAX_EARLY {
            self.early.pop_front();
            steps.out.push(Step::Unpaired);
        }
        self.early.push_back(answer);
    }

    pub fn end(&mut self, key: Key, mut outcome: Outcome, steps: &mut Steps) {
        let Some(open) = self.open.remove(&key) else { return };
        (outcome.response_bytes, outcome.more_request_bytes) =
            (open.response_bytes, open.more_request_bytes);
        steps.out.extend(open.numbers.map(|number| Step::Ended(number, outcome.clone().into())));
    }

    pub fn end_all(&mut self, keys: impl RangeBounds<Key>, outcome: &Outcome, steps: &mut Steps) {
        for key in self.open.range(keys).map(|(key, _)| *key).collect::<Vec<_>>() {
            self.end(key, outcome.clone(), steps);
        }
    }

    /// Returns how many replies have waited for their requests in vain.
    pub fn expire(&mut self, now: KernelTime) -> usize {
        let before = self.early.len();
        self.early.retain(|answer| now.since(answer.time) < EARLY_REPLY_TIMEOUT);
        before - self.early.len()
    }
}
