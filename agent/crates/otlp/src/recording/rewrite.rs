//! Changes recorded spans on their way to a collector: drops types, and moves times.

use borehole_model::{
    span::{Attr, DroppedSpans},
    trace_type::TypeSet,
};
use opentelemetry_proto::tonic::trace::v1::Span;

use super::json;

/// A span's id, and enough of its trace's to tell producers that count from 1 apart.
type SpanKey = [[u8; 8]; 2];

fn span_key(trace: &[u8], span: &[u8]) -> Option<SpanKey> {
    Some([*trace.last_chunk()?, span.try_into().ok()?])
}

/// What has to be known of all the files before the first span is sent.
pub struct Survey {
    types: TypeSet,
    dropped: DroppedSpans<SpanKey>,
    last_end: u64,
}

impl Survey {
    pub fn new(types: TypeSet) -> Self {
        Self { types, dropped: DroppedSpans::default(), last_end: 0 }
    }

    pub fn add(&mut self, document: &json::Document) {
        let scopes = document.resource_spans.iter().flat_map(|group| &group.scope_spans);
        for span in scopes.flat_map(|scope| &scope.spans) {
            let named = span.attributes.iter().find(|pair| pair.key == Attr::Type.name());
            let trace_type = named.and_then(|pair| pair.value.text().parse().ok());
            if self.types == TypeSet::ALL || trace_type.is_some_and(|it| self.types.contains(it)) {
                self.last_end = self.last_end.max(span.end_time_unix_nano.unsigned());
            } else if let Some(key) = span_key(&span.trace_id.0, &span.span_id.0) {
                self.dropped.insert(
                    key,
                    span.parent_span_id
                        .filter(|it| it.0 != [0; 8])
                        .map(|parent| [key[0], parent.0]),
                );
            }
        }
    }

    /// With `end_at`, the last span is to end then.
    pub fn rewrite(self, end_at: Option<u64>) -> Rewrite {
        let shift = end_at.map_or(0, |end_at| end_at.wrapping_sub(self.last_end) as i64);
        Rewrite { dropped: self.dropped, shift }
    }
}

#[derive(Default)]
pub struct Rewrite {
    dropped: DroppedSpans<SpanKey>,
    shift: i64,
}

impl Rewrite {
    /// Returns whether the span is kept. It then hangs from its nearest kept ancestor.
    pub fn apply(&self, span: &mut Span) -> bool {
        if span_key(&span.trace_id, &span.span_id).is_some_and(|key| self.dropped.contains(key)) {
            return false;
        }
        match span_key(&span.trace_id, &span.parent_span_id).map(|it| self.dropped.nearest_kept(it))
        {
            Some(Some([_, kept])) => span.parent_span_id = kept.to_vec(),
            Some(None) => {
                span.parent_span_id.clear();
                span.attributes.retain(|pair| pair.key != Attr::Evidence.name());
            }
            None => {}
        }
        let events = span.events.iter_mut().map(|event| &mut event.time_unix_nano);
        for time in events.chain([&mut span.start_time_unix_nano, &mut span.end_time_unix_nano]) {
            *time = time.saturating_add_signed(self.shift);
        }
        true
    }
}
