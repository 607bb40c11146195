//! Sends the live findings to Alertmanagers and webhooks. Each has a thread, so one that is away delays no other.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc,
        mpsc::{self, SyncSender},
    },
    time::{Duration, Instant},
};

use borehole_model::{
    humanize::moment,
    live_finding::LiveFinding,
    loss::{Loss, Losses},
    text::Escaped,
    time::MINUTE,
};
use borehole_otlp::{
    export::{Endpoint, Header, Webhook},
    runtime::runtime,
};
use borehole_probe::{clock::wall_clock, host};
use serde_json::{Value, json};

/// Alertmanager is told of an open finding this often. It resolves one by itself that is not renewed.
const RESEND_PERIOD: Duration = Duration::from_secs(30);
const LIFETIME: u64 = 3 * MINUTE;
/// A webhook's message is given up after this long.
const MAX_RETRY_TIME: Duration = Duration::from_secs(600);
const MAX_WAITING: usize = 256;

#[derive(Default)]
pub struct Receivers {
    pub alertmanagers: Vec<Endpoint>,
    pub webhooks: Vec<Endpoint>,
    pub headers: Vec<Header>,
    /// These join the labels of every finding.
    pub labels: Vec<(String, String)>,
}

struct Update {
    open: Vec<LiveFinding>,
    changes: Vec<LiveFinding>,
}

/// What one receiver has yet to be told.
trait Outbox: Send + 'static {
    fn add(&mut self, update: Update);
    fn next(&self, labels: &[(String, String)]) -> Option<Value>;
    /// What `next` gave has arrived.
    fn confirm(&mut self);
}

pub struct Notifier {
    threads: Vec<SyncSender<Update>>,
    losses: Arc<Losses>,
}

impl Notifier {
    pub fn start(receivers: Receivers, losses: Arc<Losses>) -> anyhow::Result<Self> {
        let start = |kind: &'static str, url: Endpoint, mut outbox: Box<dyn Outbox>| {
            let (webhook, runtime) = (Webhook::new(url, receivers.headers.clone())?, runtime()?);
            let ((thread, updates), labels) =
                (mpsc::sync_channel(MAX_WAITING), receivers.labels.clone());
            std::thread::spawn(move || {
                let mut is_failing = false;
                while let Ok(first) = updates.recv() {
                    [first].into_iter().chain(updates.try_iter()).for_each(|it| outbox.add(it));
                    while let Some(body) = outbox.next(&labels) {
                        let outcome = runtime.block_on(webhook.post(&body));
                        let was_failing = std::mem::replace(&mut is_failing, outcome.is_err());
                        match outcome {
                            Ok(()) => outbox.confirm(),
                            Err(_) if was_failing => break,
                            Err(problem) => log::warn!(
                                "the {kind} at {} cannot be told of a finding, and is tried again: {problem}",
                                webhook.host()
                            ),
                        }
                    }
                }
            });
            anyhow::Ok(thread)
        };
        let alertmanagers = receivers.alertmanagers.iter().map(|url| {
            start("Alertmanager", url.ending_in("/api/v2/alerts"), Box::<Alerts>::default())
        });
        let webhooks = receivers.webhooks.iter().map(|url| {
            start(
                "webhook",
                url.clone(),
                Box::new(Messages { waiting: VecDeque::new(), losses: losses.clone() }),
            )
        });
        Ok(Self { threads: alertmanagers.chain(webhooks).collect::<Result<_, _>>()?, losses })
    }

    /// It never waits.
    pub fn tell(&self, open: &[LiveFinding], changes: &[LiveFinding]) {
        for thread in &self.threads {
            if thread.try_send(Update { open: open.into(), changes: changes.into() }).is_err() {
                self.losses.add(Loss::AlertUnsent, changes.len() as u64);
            }
        }
    }
}

fn labels_of(finding: &LiveFinding, added: &[(String, String)]) -> BTreeMap<String, String> {
    let own = finding
        .labels()
        .into_iter()
        .map(|(name, value)| (name.into(), Escaped(&value).to_string()));
    let all =
        added.iter().cloned().chain(own).filter(|(_, value): &(String, String)| !value.is_empty());
    [("alertname".into(), "BoreholeFinding".into())].into_iter().chain(all).collect()
}

/// Alertmanager tells alerts apart by their labels, so a finding that becomes critical ends one and begins another.
#[derive(Default)]
struct Alerts {
    open: Vec<LiveFinding>,
    ended: Vec<LiveFinding>,
    /// When it last had all of these.
    confirmed: Option<Instant>,
}

impl Outbox for Alerts {
    fn add(&mut self, Update { open, changes }: Update) {
        let is_over = |old: &LiveFinding| open.iter().all(|new| new.labels() != old.labels());
        self.ended.append(&mut self.open);
        self.ended.retain(is_over);
        self.ended.truncate(MAX_WAITING);
        self.confirmed.take_if(|_| !changes.is_empty());
        self.open = open;
    }

    fn next(&self, labels: &[(String, String)]) -> Option<Value> {
        let alert = |finding: &LiveFinding, end: u64| {
            json!({
                "labels": labels_of(finding, labels),
                "annotations": {
                    "summary": Escaped(&finding.summary).to_string(),
                    "description": finding.next_step,
                    "example_trace_id": finding.example_trace_id.as_deref().unwrap_or_default(),
                },
                // The nodes' clocks can differ, and an alert must not end before it starts.
                "startsAt": moment(finding.start_unix_ns.min(end)),
                "endsAt": moment(end),
            })
        };
        let open = self.open.iter().map(|it| alert(it, wall_clock() + LIFETIME));
        let all: Vec<_> = open.chain(self.ended.iter().map(|it| alert(it, wall_clock()))).collect();
        let is_due = self.confirmed.is_none_or(|last| last.elapsed() >= RESEND_PERIOD);
        (is_due && !all.is_empty()).then(|| all.into())
    }

    fn confirm(&mut self) {
        (self.ended, self.confirmed) = (Vec::new(), Some(Instant::now()));
    }
}

/// A webhook gets each change once, in order.
struct Messages {
    waiting: VecDeque<(Instant, LiveFinding)>,
    losses: Arc<Losses>,
}

impl Outbox for Messages {
    fn add(&mut self, update: Update) {
        self.waiting.extend(update.changes.into_iter().map(|finding| (Instant::now(), finding)));
        while self.waiting.len() > MAX_WAITING
            || self.waiting.front().is_some_and(|(since, _)| since.elapsed() > MAX_RETRY_TIME)
        {
            self.waiting.pop_front();
            self.losses.add(Loss::AlertUnsent, 1);
        }
    }

    fn next(&self, labels: &[(String, String)]) -> Option<Value> {
        let (_, finding) = self.waiting.front()?;
        let mut body = json!({
            "key": finding.key(),
            "status": if finding.resolved { "resolved" } else { "firing" },
            "labels": labels_of(finding, labels),
            "sender": host::name(),
        });
        body.as_object_mut()?.extend(json!(finding).as_object()?.clone());
        Some(body)
    }

    fn confirm(&mut self) {
        self.waiting.pop_front();
    }
}
