//! Where capture leaves what the history is to keep.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use borehole_history::{Class, append_row};
use borehole_model::{
    loss::{Loss, Losses},
    request_row::RequestRow,
};
use borehole_otlp::queue::QueueSender;

use super::{Disk, encoder::Encoder, recent::Recent};
use crate::sinks::StatsNote;

/// Of each class. This is about a second of 25,000 requests.
const MAX_ROW_BYTES: usize = 4 << 20;
const MAX_NOTES: usize = 1024;
const NOT_FOUND: u16 = 404;

/// What its target's settings say.
#[derive(Clone, PartialEq)]
pub struct HistoryConfig {
    pub slow: Option<Duration>,
    pub added: Vec<(String, String)>,
    pub settings: Vec<(String, String)>,
}

#[derive(Default)]
pub struct RowBuffer {
    pub bytes: Vec<u8>,
    pub count: u64,
}

#[derive(Default)]
pub struct Inbox {
    /// It stays when the target is turned off, for the last traces.
    pub config: Option<HistoryConfig>,
    /// For each class.
    pub rows: [RowBuffer; 2],
    pub notes: Vec<StatsNote>,
    is_on: bool,
}

pub struct HistorySink {
    pub disk: Disk,
    inbox: Mutex<Inbox>,
    recent: Mutex<Recent>,
    /// Those of the whole agent.
    pub(super) losses: Arc<Losses>,
}

impl HistorySink {
    pub fn new(disk: Disk, losses: Arc<Losses>) -> Arc<Self> {
        Self { disk, inbox: Mutex::default(), recent: Mutex::default(), losses }.into()
    }

    fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn recent(&self) -> MutexGuard<'_, Recent> {
        self.recent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set(&self, config: Option<HistoryConfig>) {
        let mut inbox = self.inbox();
        inbox.is_on = config.is_some();
        inbox.config = config.or(inbox.config.take());
    }

    pub fn is_on(&self) -> bool {
        self.inbox().is_on
    }

    pub fn start(self: Arc<Self>, losses: Arc<Losses>) -> QueueSender {
        QueueSender::spawn(losses, move |queue| Encoder::new(&self).run(queue))
    }

    pub fn add_row(&self, row: &RequestRow) {
        let mut inbox = self.inbox();
        let slow = inbox.config.as_ref().and_then(|config| config.slow);
        // Clients ask for keys that are not there all the time.
        let stands_out = row.is_error() && (row.failed || row.status != NOT_FOUND)
            || slow.is_some_and(|slow| Duration::from_nanos(row.duration_ns) >= slow);
        let rows = &mut inbox.rows
            [if stands_out { Class::SlowOrFailed } else { Class::Ordinary } as usize];
        if rows.bytes.len() >= MAX_ROW_BYTES {
            return self.losses.add(Loss::HistoryRows, 1);
        }
        append_row(&mut rows.bytes, row);
        rows.count += 1;
    }

    pub fn add_note(&self, note: StatsNote) {
        match &mut self.inbox().notes {
            notes if notes.len() < MAX_NOTES => notes.push(note),
            _ => self.losses.add(Loss::StatsDropped, 1),
        }
    }

    pub(super) fn take(&self) -> Inbox {
        let mut inbox = self.inbox();
        let empty = Inbox { config: inbox.config.clone(), is_on: inbox.is_on, ..Inbox::default() };
        std::mem::replace(&mut inbox, empty)
    }
}
