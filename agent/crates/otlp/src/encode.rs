//! Writes traces as OTLP requests that a collector will accept in one piece. It goes straight to
//! protobuf: building the generated structs first takes some twenty allocations a span.

use std::sync::Arc;

use borehole_model::span::{Attr, Resource, Scalar, Span, Trace, TraceId, Value};
use bytes::Bytes;

use crate::queue::SpanBatch;

/// Well below the 4 MiB at which gRPC servers commonly stop.
pub const BATCH_BYTES: usize = 2 << 20;
const PACKED_BYTES: usize = 8 << 10;
const SAMPLED: u32 = 1;
const STATUS_ERROR: u64 = 2;

/// An `ExportTraceServiceRequest`.
pub struct Encoded {
    pub body: Bytes,
    pub spans: usize,
}

/// Each method takes the number of a field.
#[derive(Default)]
struct Writer(Vec<u8>);

impl Writer {
    #[inline]
    fn varint(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.0.push(number as u8);
    }

    fn number(&mut self, field: u64, number: u64) {
        self.varint(field << 3);
        self.varint(number);
    }

    fn fixed<const SIZE: usize>(&mut self, field: u64, little_endian: [u8; SIZE]) {
        self.varint(field << 3 | if SIZE == 8 { 1 } else { 5 });
        self.0.extend_from_slice(&little_endian);
    }

    /// For this many bytes, which are to follow.
    #[inline]
    fn announce(&mut self, field: u64, length: usize) {
        self.varint(field << 3 | 2);
        self.varint(length as u64);
    }

    #[inline]
    fn bytes(&mut self, field: u64, bytes: &[u8]) {
        self.announce(field, bytes.len());
        self.0.extend_from_slice(bytes);
    }

    /// Most are short enough for the one byte that is kept for the length.
    fn message(&mut self, field: u64, write: impl FnOnce(&mut Self)) {
        self.announce(field, 0);
        let start = self.0.len();
        write(self);
        let end = self.0.len();
        if end - start < 0x80 {
            self.0[start - 1] = (end - start) as u8;
        } else {
            self.varint((end - start) as u64 >> 7);
            let longer = self.0.len() - end;
            self.0[start - 1] = (end - start) as u8 | 0x80;
            self.0[start..].rotate_right(longer);
        }
    }

    fn attribute(&mut self, field: u64, name: &str, is_list: bool, value: &Value) {
        let any_value = |out: &mut Self| match value.scalar() {
            Scalar::Text(text) => out.bytes(1, text.as_bytes()),
            Scalar::Integer(number) => out.number(3, number as u64),
        };
        self.message(field, |out| {
            out.bytes(1, name.as_bytes());
            match is_list {
                true => out.message(2, |out| out.message(5, |out| out.message(1, any_value))),
                false => out.message(2, any_value),
            }
        });
    }

    fn span(&mut self, trace: TraceId, state: &str, span: &Span) {
        self.bytes(1, &trace.to_bytes());
        self.bytes(2, &span.id.to_bytes());
        if !state.is_empty() {
            self.bytes(3, state.as_bytes());
        }
        span.parent.inspect(|parent| self.bytes(4, &parent.to_bytes()));
        self.bytes(5, span.name.as_bytes());
        self.number(6, span.kind as u64);
        self.fixed(7, span.start.to_le_bytes());
        self.fixed(8, span.end.to_le_bytes());
        self.attribute(9, Attr::Type.name(), false, &span.trace_type.name().into());
        span.attributes
            .0
            .iter()
            .for_each(|(it, value)| self.attribute(9, it.name(), it.is_list(), value));
        for link in &span.links {
            self.message(13, |out| {
                out.bytes(1, &link.trace.to_bytes());
                out.bytes(2, &link.span.to_bytes());
            });
        }
        if span.failed {
            self.message(15, |out| out.number(3, STATUS_ERROR));
        }
        self.fixed(16, SAMPLED.to_le_bytes());
    }

    fn resource_spans(&mut self, resource: &[(&str, Value)], spans: &[&[u8]]) {
        let (mut head, mut scope) = (Self::default(), Self::default());
        head.message(1, |out| {
            resource.iter().for_each(|(name, it)| out.attribute(1, name, false, it))
        });
        scope.message(1, |out| {
            out.bytes(1, b"borehole");
            out.bytes(2, env!("CARGO_PKG_VERSION").as_bytes());
        });
        let length = scope.0.len() + spans.iter().map(|run| run.len()).sum::<usize>();
        head.announce(2, length);
        self.announce(1, head.0.len() + length);
        self.0.reserve_exact(head.0.len() + length);
        [&head.0[..], &scope.0].iter().chain(spans).for_each(|part| self.0.extend_from_slice(part));
    }
}

/// Whole traces of one process, as the spans of a `ScopeSpans`.
pub struct Packed {
    resource: Arc<Resource>,
    bytes: Box<[u8]>,
    /// Where each span ends.
    ends: Box<[usize]>,
}

impl SpanBatch for Encoded {
    fn spans(&self) -> usize {
        self.spans
    }
}

impl SpanBatch for Packed {
    fn spans(&self) -> usize {
        self.ends.len()
    }
}

#[derive(Default)]
pub struct Packer {
    packed: Vec<Packed>,
    /// The batch that is being filled.
    resource: Arc<Resource>,
    out: Writer,
    ends: Vec<usize>,
}

impl Packer {
    pub fn add(&mut self, trace: &Trace) {
        if self.out.0.len() >= PACKED_BYTES || !Arc::ptr_eq(&self.resource, &trace.resource) {
            self.seal();
            self.resource = trace.resource.clone();
        }
        for span in &trace.spans {
            self.out.message(2, |out| out.span(trace.id, &trace.state, span));
            self.ends.push(self.out.0.len());
        }
    }

    fn seal(&mut self) {
        if !self.ends.is_empty() {
            let (bytes, ends) = (self.out.0[..].into(), self.ends.drain(..).collect());
            self.packed.push(Packed { resource: self.resource.clone(), bytes, ends });
            self.out.0.clear();
            self.out.0.shrink_to(4 * PACKED_BYTES);
        }
    }

    pub fn take(&mut self) -> Vec<Packed> {
        self.seal();
        std::mem::take(&mut self.packed)
    }
}

/// The spans of one request, by resource.
#[derive(Default)]
struct Groups<'a> {
    all: Vec<(&'a Arc<Resource>, Vec<&'a [u8]>)>,
    spans: usize,
    bytes: usize,
}

impl<'a> Groups<'a> {
    fn push(&mut self, resource: &'a Arc<Resource>, run: &'a [u8], spans: usize) {
        match self.all.iter_mut().find(|(known, _)| *known == resource) {
            Some((_, runs)) => runs.push(run),
            None => self.all.push((resource, vec![run])),
        }
        (self.spans, self.bytes) = (self.spans + spans, self.bytes + run.len());
    }

    fn finish(self, added: &[(String, String)]) -> Encoded {
        let mut request = Writer::default();
        for (resource, runs) in self.all {
            request.resource_spans(&resource.overridden_by(added), &runs);
        }
        Encoded { body: request.0.into(), spans: self.spans }
    }
}

/// `added` are attributes for every resource.
pub fn requests(batches: Vec<Packed>, added: &[(String, String)]) -> Vec<Encoded> {
    let (mut requests, mut groups) = (Vec::new(), Groups::default());
    for Packed { resource, bytes, ends } in &batches {
        let (mut start, mut ends) = (0, &ends[..]);
        while !ends.is_empty() {
            if groups.bytes >= BATCH_BYTES {
                requests.push(std::mem::take(&mut groups).finish(added));
            }
            let fitting =
                ends.partition_point(|end| groups.bytes + end - start <= BATCH_BYTES).max(1);
            groups.push(resource, &bytes[start..ends[fitting - 1]], fitting);
            (start, ends) = (ends[fitting - 1], &ends[fitting..]);
        }
    }
    requests.extend((groups.spans > 0).then(|| groups.finish(added)));
    requests
}

pub fn requests_of(traces: &[Trace], added: &[(String, String)]) -> Vec<Encoded> {
    let mut packer = Packer::default();
    traces.iter().for_each(|trace| packer.add(trace));
    requests(packer.take(), added)
}

#[cfg(test)]
mod tests {
    use borehole_model::trace_type::TraceType::Os;
    use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
    use prost::Message;

    use super::*;

    #[test]
    fn a_huge_trace_is_split_below_the_grpc_limit() {
        let mut trace = Trace::chain(&[Os; 5000]);
        trace
            .spans
            .iter_mut()
            .for_each(|span| span.attributes.set(Attr::FilePath, "x".repeat(2000)));
        let requests = requests_of(&[trace], &[]);
        assert_eq!(requests.iter().map(|request| request.spans).sum::<usize>(), 5000);
        assert!(requests.iter().all(|request| request.body.len() < 3 << 20));
    }

    #[test]
    fn at_every_size_of_length_the_bytes_are_those_of_the_generated_code() {
        for length in (1..300).chain(16_200..16_400) {
            let mut trace = Trace::chain(&[Os; 2]);
            trace.spans[1].attributes.set(Attr::FilePath, "x".repeat(length));
            trace.spans.iter_mut().for_each(|span| span.start = 1);
            let body = requests_of(&[trace], &[]).remove(0).body;
            let decoded = ExportTraceServiceRequest::decode(&*body).unwrap();
            assert_eq!(decoded.resource_spans[0].scope_spans[0].spans.len(), 2);
            assert!(decoded.encode_to_vec() == body, "{length}");
        }
    }
}
