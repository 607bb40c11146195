//! A fast way through spans that are written as Borehole and the Collector write them: with no
//! spaces, and the usual order of fields. Whatever differs is left to serde, piece by piece.

use std::borrow::Cow;

use serde::Deserialize;

use super::json::{Document, Id, Integer, KeyValue, Span, Status, Value};

const SPANS: &str = r#""spans":["#;

/// Nothing means only that this way does not work.
pub fn parse(line: &str) -> Option<Document<'_>> {
    let (mut input, mut outline, mut lists) = (Input(line), String::new(), Vec::new());
    while let Some(at) = memchr::memmem::find(input.0.as_bytes(), SPANS.as_bytes()) {
        let before;
        (before, input.0) = input.0.split_at(at + SPANS.len());
        outline.extend([before, "]"]);
        lists.push(input.list(Input::span, 0)?);
    }
    outline.push_str(input.0);
    let mut document = serde_json::from_str::<Document>(&outline).ok()?.without_spans();
    let scopes: Vec<_> =
        document.resource_spans.iter_mut().flat_map(|group| &mut group.scope_spans).collect();
    // Each scope must have had one of the lists, and no other.
    (scopes.len() == lists.len() && outline.matches(r#""spans""#).count() == lists.len())
        .then_some(())?;
    scopes.into_iter().zip(lists).for_each(|(scope, spans)| scope.spans = spans);
    Some(document)
}

#[derive(Clone, Copy)]
struct Input<'a>(&'a str);

impl<'a> Input<'a> {
    #[inline(always)]
    fn skip(&mut self, text: &str) -> Option<()> {
        self.0.strip_prefix(text).map(|rest| self.0 = rest)
    }

    /// The rest of a string that has no escape, after `opening`.
    #[inline(always)]
    fn text(&mut self, opening: &str) -> Option<&'a str> {
        let rest = self.0.strip_prefix(opening)?;
        let (text, rest) = rest.split_at(memchr::memchr2(b'"', b'\\', rest.as_bytes())?);
        self.0 = rest.strip_prefix('"')?;
        Some(text)
    }

    #[inline(always)]
    fn digits(&mut self, opening: &str) -> Option<Integer> {
        let rest = self.0.strip_prefix(opening)?;
        let (digits, rest) = rest.split_at(rest.bytes().position(|byte| !byte.is_ascii_digit())?);
        self.0 = rest;
        Integer::parse(digits)
    }

    /// The items up to the closing bracket.
    fn list<T: Deserialize<'a>>(
        &mut self,
        fast: impl Fn(&mut Self) -> Option<T>,
        usual_length: usize,
    ) -> Option<Vec<T>> {
        let mut items = Vec::with_capacity(usual_length);
        while self.skip("]").is_none() {
            if !items.is_empty() {
                self.skip(",")?;
            }
            let start = self.0;
            items.push(fast(self).or_else(|| {
                let mut values = serde_json::Deserializer::from_str(start).into_iter();
                let value = values.next()?.ok();
                self.0 = &start[values.byte_offset()..];
                value
            })?);
        }
        Some(items)
    }

    fn span(&mut self) -> Option<Span<'a>> {
        let trace_id = Id::parse(self.text(r#"{"traceId":""#)?)?;
        let span_id = Id::parse(self.text(r#","spanId":""#)?)?;
        let early_state = self.text(r#","traceState":""#);
        let parent_span_id =
            self.text(r#","parentSpanId":""#).map_or(Some(None), |id| Id::parse(id).map(Some))?;
        let trace_state = self.text(r#","traceState":""#).or(early_state).map(Cow::Borrowed);
        self.digits(r#","flags":"#);
        let name = self.text(r#","name":""#)?.into();
        let kind = self.digits(r#","kind":"#)?;
        let start_time_unix_nano = self.digits(r#","startTimeUnixNano":""#)?;
        let end_time_unix_nano = self.digits(r#"","endTimeUnixNano":""#)?;
        self.skip(r#"","attributes":["#)?;
        let attributes = self.list(Self::attribute, if kind.unsigned() == 1 { 6 } else { 20 })?;
        let status = match self.skip(r#","status":{"#) {
            Some(()) => {
                (
                    Some(Status { code: self.digits(r#""code":"#).unwrap_or_default() }),
                    self.skip("}")?,
                )
                    .0
            }
            None => None,
        };
        self.skip("}")?;
        Some(Span {
            trace_id,
            span_id,
            parent_span_id,
            trace_state,
            name,
            kind,
            start_time_unix_nano,
            end_time_unix_nano,
            attributes,
            status,
        })
    }

    fn attribute(&mut self) -> Option<KeyValue<'a>> {
        let key = self.text(r#"{"key":""#)?.into();
        let value = match self.text(r#","value":{"stringValue":""#) {
            Some(text) => Value::Text(Cow::Borrowed(text)),
            None => Value::Number(
                (self.digits(r#","value":{"intValue":""#)?.unsigned(), self.skip("\"")?).0,
            ),
        };
        self.skip("}}")?;
        Some(KeyValue { key, value })
    }
}
