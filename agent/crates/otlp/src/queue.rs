//! The bounded queue between the capture thread and a destination's thread.

use std::{
    collections::VecDeque,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use borehole_model::{
    loss::{Loss, Losses},
    span::Trace,
};

const MAX_SPANS: usize = 200_000;
const MAX_NOTE_BYTES: usize = 8 << 20;

#[derive(Clone, Default)]
pub struct Progress {
    /// Spans that are queued, or taken and not yet settled.
    pub held: usize,
    pub delivered: u64,
    /// Why the last attempt failed.
    pub problem: Option<String>,
}

/// Whole traces, in the form that a destination takes.
pub trait SpanBatch: Send + 'static {
    fn spans(&self) -> usize;
}

impl SpanBatch for Trace {
    fn spans(&self) -> usize {
        self.spans.len()
    }
}

struct State<T> {
    traces: VecDeque<T>,
    /// The spans in `traces`.
    waiting: usize,
    /// Lines for a recording that hold no spans.
    notes: Vec<Vec<u8>>,
    progress: Progress,
    closed: bool,
    reader_left: bool,
}

impl<T: SpanBatch> State<T> {
    fn take(&mut self, max_spans: usize) -> Option<Vec<T>> {
        let mut spans = 0;
        let fitting = self.traces.iter().take_while(|trace| {
            let fits = spans < max_spans;
            spans += trace.spans();
            fits
        });
        let count = fitting.count();
        self.waiting -= self.traces.iter().take(count).map(T::spans).sum::<usize>();
        (count > 0 || !self.closed).then(|| self.traces.drain(..count).collect())
    }
}

pub struct Queue<T = Trace> {
    state: Mutex<State<T>>,
    changed: Condvar,
    losses: Arc<Losses>,
}

/// The sending end. Sending never blocks.
pub struct QueueSender<T = Trace>(Arc<Queue<T>>);

impl<T: SpanBatch> Queue<T> {
    fn lock(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits until there are traces, or no more can come.
    pub fn await_any(&self) -> &Self {
        drop(
            self.changed.wait_while(self.lock(), |state| state.traces.is_empty() && !state.closed),
        );
        self
    }

    /// Waits for traces and takes about `max_spans` of them; nothing once closed and empty.
    pub fn take(&self, max_spans: usize) -> Option<Vec<T>> {
        self.await_any().lock().take(max_spans)
    }

    /// The same, but it waits for that many spans until `deadline`, and may then give none.
    pub fn gather(&self, max_spans: usize, deadline: Instant) -> Option<Vec<T>> {
        let timeout = deadline.saturating_duration_since(Instant::now());
        let waited = self.changed.wait_timeout_while(self.lock(), timeout, |state| {
            state.waiting < max_spans && !state.closed
        });
        waited.unwrap_or_else(PoisonError::into_inner).0.take(max_spans)
    }

    pub fn take_notes(&self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.lock().notes)
    }

    /// Records how the last attempt went, and returns how the one before it did.
    pub fn swap_problem(&self, problem: Option<String>) -> Option<String> {
        std::mem::replace(&mut self.lock().progress.problem, problem)
    }

    /// Accounts for spans that were taken: they arrived, or were lost in this way.
    pub fn settle(&self, spans: usize, loss: Option<Loss>) {
        let mut state = self.lock();
        // Those that `QueueSender::finish` gave up on are counted already.
        let spans = spans.min(state.progress.held);
        state.progress.held -= spans;
        match loss {
            Some(loss) => self.losses.add(loss, spans as u64),
            None => state.progress.delivered += spans as u64,
        }
        self.changed.notify_all();
    }
}

impl<T: SpanBatch> QueueSender<T> {
    /// Runs `reader` on a new thread.
    pub fn spawn(
        losses: Arc<Losses>,
        reader: impl FnOnce(&Arc<Queue<T>>) + Send + 'static,
    ) -> Self {
        let state = State {
            traces: VecDeque::new(),
            waiting: 0,
            notes: Vec::new(),
            progress: Progress::default(),
            closed: false,
            reader_left: false,
        };
        let queue = Arc::new(Queue { state: state.into(), changed: Condvar::new(), losses });
        let sender = Self(queue.clone());
        std::thread::spawn(move || {
            reader(&queue);
            queue.lock().reader_left = true;
            queue.changed.notify_all();
        });
        sender
    }

    /// Traces that do not fit are dropped whole, and counted.
    pub fn send(&self, traces: Vec<T>) {
        if traces.is_empty() {
            return;
        }
        let mut state = self.0.lock();
        for trace in traces {
            if state.progress.held + trace.spans() > MAX_SPANS {
                self.0.losses.add(Loss::QueueFull, trace.spans() as u64);
            } else {
                state.progress.held += trace.spans();
                state.waiting += trace.spans();
                state.traces.push_back(trace);
            }
        }
        self.0.changed.notify_all();
    }

    /// A note that does not fit is dropped, and counted.
    pub fn send_note(&self, line: Vec<u8>) {
        let notes = &mut self.0.lock().notes;
        match notes.iter().chain([&line]).map(Vec::len).sum() {
            0..=MAX_NOTE_BYTES => notes.push(line),
            _ => self.0.losses.add(Loss::StatsDropped, 1),
        }
    }

    pub fn progress(&self) -> Progress {
        self.0.lock().progress.clone()
    }

    /// Whether the destination has gone for good, as a closed pipe has.
    pub fn is_broken(&self) -> bool {
        self.0.lock().reader_left
    }

    /// Waits until `deadline` for the reader to finish, counts the rest as lost, and returns how
    /// many spans were delivered in all.
    pub fn finish(self, deadline: Instant) -> u64 {
        let mut state = self.0.lock();
        state.closed = true;
        self.0.changed.notify_all();
        let timeout: Duration = deadline.saturating_duration_since(Instant::now());
        let waited = self.0.changed.wait_timeout_while(state, timeout, |state| !state.reader_left);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.traces.clear();
        state.waiting = 0;
        self.0.losses.add(Loss::ExportFailed, std::mem::take(&mut state.progress.held) as u64);
        state.progress.delivered
    }
}

#[cfg(test)]
mod tests {
    use borehole_model::trace_type::TraceType::Os;

    use super::*;

    #[test]
    fn a_stuck_reader_costs_a_bounded_queue_and_every_span_is_counted() {
        let losses = Arc::<Losses>::default();
        let (release, stuck) = std::sync::mpsc::channel::<()>();
        let sender = QueueSender::spawn(losses.clone(), move |_| _ = stuck.recv());
        sender.send(vec![Trace::chain(&[Os; 1000]); 250]);
        assert_eq!(sender.finish(Instant::now()), 0);
        assert_eq!(losses.summary(), "queue_full=50000 export_failed=200000");
        drop(release);
    }
}
