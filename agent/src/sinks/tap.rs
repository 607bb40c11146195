//! Sends a queue's traces to a command on this or another node, with this agent's losses.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use borehole_model::{
    loss::{Loss, Losses},
    span::Trace,
};
use borehole_otlp::{
    encode,
    queue::{Queue, QueueSender},
    recording::members,
};

use super::recorder::waiting_notes;
use crate::tap::Chunk;

const PERIOD: Duration = Duration::from_millis(500);
const CHUNK_SPANS: usize = 4096;

pub struct RemoteSink {
    /// Waits for room, and returns whether the command is still there.
    pub send: Box<dyn Fn(Chunk) -> bool + Send>,
    pub as_recording: bool,
    /// Attributes for every resource.
    pub added: Vec<(String, String)>,
    pub servers: Vec<String>,
    /// Those of the whole agent.
    pub losses: Arc<Losses>,
}

impl RemoteSink {
    pub fn start(mut self, own: Arc<Losses>) -> QueueSender {
        QueueSender::spawn(own.clone(), move |queue| {
            (self.send)(Chunk { servers: std::mem::take(&mut self.servers), ..Chunk::default() });
            let mut told = self.counts(&own);
            while let Some(traces) = queue.gather(CHUNK_SPANS, Instant::now() + PERIOD) {
                for chunk in self.chunks(traces) {
                    let spans = chunk.spans as usize;
                    queue.settle(spans, (!(self.send)(chunk)).then_some(Loss::ExportFailed));
                }
                self.send_notes(queue);
                let before = std::mem::replace(&mut told, self.counts(&own));
                let grown = told.iter().filter(|(name, count)| before[*name] < **count);
                let losses: BTreeMap<_, _> =
                    grown.map(|(name, count)| (name.to_string(), count - before[name])).collect();
                if !losses.is_empty() {
                    (self.send)(Chunk { losses, ..Chunk::default() });
                }
            }
            self.send_notes(queue);
        })
    }

    fn send_notes(&self, queue: &Queue) {
        let data = waiting_notes(queue);
        if !data.is_empty() {
            (self.send)(Chunk { data, ..Chunk::default() });
        }
    }

    /// Without those of the agent's other targets.
    fn counts(&self, own: &Losses) -> BTreeMap<&'static str, u64> {
        self.losses
            .iter()
            .chain(Loss::OF_TARGETS.map(|loss| (loss.name(), own.get(loss))))
            .collect()
    }

    fn chunks(&self, traces: Vec<Trace>) -> Vec<Chunk> {
        let chunk = |data, spans: usize, traces: usize| Chunk {
            data,
            spans: spans as u64,
            traces: traces as u64,
            ..Chunk::default()
        };
        if !self.as_recording || traces.is_empty() {
            let requests = encode::requests_of(&traces, &self.added).into_iter();
            return requests.map(|it| chunk(it.body.into(), it.spans, 0)).collect();
        }
        let data = members(&traces, &self.added).expect("a vector takes every write");
        let roots = traces.iter().filter(|trace| trace.spans[0].parent.is_none());
        vec![chunk(data, traces.iter().map(|trace| trace.spans.len()).sum(), roots.count())]
    }
}
