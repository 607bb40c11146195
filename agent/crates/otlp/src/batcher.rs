//! Cuts the requests of a recording into ones that a collector will accept in one piece.

use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    trace::v1::{self as otlp, ResourceSpans},
};
use prost::Message;

use crate::encode::BATCH_BYTES;

#[derive(Default)]
pub struct Batch {
    pub request: ExportTraceServiceRequest,
    pub spans: usize,
    bytes: usize,
}

impl Batch {
    fn push_to(&mut self, index: usize, span: otlp::Span) {
        self.spans += 1;
        self.bytes += span.encoded_len();
        self.request.resource_spans[index].scope_spans[0].spans.push(span);
    }
}

/// Regroups requests of any size into batches, and drops groups that have no spans.
#[derive(Default)]
pub struct Batcher(Vec<Batch>);

impl Batcher {
    pub fn add(
        &mut self,
        request: ExportTraceServiceRequest,
        mut keeps: impl FnMut(&mut otlp::Span) -> bool,
    ) {
        for mut group in request.resource_spans {
            for mut scope in std::mem::take(&mut group.scope_spans) {
                let spans = std::mem::take(&mut scope.spans);
                let empty = ResourceSpans { scope_spans: vec![scope], ..group.clone() };
                let mut is_open = false;
                for span in
                    spans.into_iter().filter_map(|mut span| keeps(&mut span).then_some(span))
                {
                    let batch = with_room(&mut self.0);
                    if !std::mem::replace(&mut is_open, true) || batch.spans == 0 {
                        batch.bytes += empty.encoded_len();
                        batch.request.resource_spans.push(empty.clone());
                    }
                    batch.push_to(batch.request.resource_spans.len() - 1, span);
                }
            }
        }
    }

    pub fn take_full(&mut self) -> Vec<Batch> {
        self.0.drain(..self.0.len().saturating_sub(1)).collect()
    }

    pub fn take_all(&mut self) -> Vec<Batch> {
        std::mem::take(&mut self.0)
    }
}

fn with_room(batches: &mut Vec<Batch>) -> &mut Batch {
    if batches.last().is_none_or(|batch| batch.bytes >= BATCH_BYTES) {
        batches.push(Batch::default());
    }
    let last = batches.len() - 1;
    &mut batches[last]
}
