//! The parts of OTLP/JSON that an analysis needs, borrowed from the line for speed.

use std::{borrow::Cow, fmt};

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{Error, Visitor},
};

pub const SERVER_KIND: u64 = 2;
pub const CLIENT_KIND: u64 = 3;
pub const ERROR_STATUS: u64 = 2;

pub fn parse(line: &[u8]) -> Result<Document<'_>, String> {
    let text = str::from_utf8(line).map_err(|error| error.to_string())?;
    let strict = super::compact::parse(text).or_else(|| serde_json::from_str(text).ok());
    let is_whole = |it: &Document| it.resource_spans.iter().all(|it| !it.scope_spans.is_empty());
    strict.filter(is_whole).map_or_else(|| in_any_dialect(text), Ok)
}

/// The same, with every field, for sending on.
pub fn parse_request(line: &[u8]) -> Result<ExportTraceServiceRequest, String> {
    let text = str::from_utf8(line).map_err(|error| error.to_string())?;
    let has_size = |id: &[u8], size| id.is_empty() || id.len() == size;
    let check = |request: ExportTraceServiceRequest| {
        let scopes = request.resource_spans.iter().flat_map(|group| &group.scope_spans);
        let is_valid = scopes.flat_map(|scope| &scope.spans).all(|span| {
            has_size(&span.trace_id, 16)
                && has_size(&span.span_id, 8)
                && has_size(&span.parent_span_id, 8)
        });
        is_valid.then_some(request).ok_or("an id is not 32 or 16 hex digits".to_owned())
    };
    let is_whole = |it: &ExportTraceServiceRequest| {
        !it.resource_spans.is_empty()
            && it.resource_spans.iter().all(|it| !it.scope_spans.is_empty())
    };
    check(
        serde_json::from_str(text)
            .ok()
            .filter(is_whole)
            .map_or_else(|| in_any_dialect(text), Ok)?,
    )
}

fn in_any_dialect<'a, T: Deserialize<'a>>(text: &str) -> Result<T, String> {
    T::deserialize(super::dialects::normalise(text)?).map_err(|error| error.message().to_owned())
}

/// Without serde's line number, which counts within the one line.
pub(super) fn explain(error: &serde_json::Error) -> String {
    error.to_string().replace(" at line 1 column", " at column")
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Document<'a> {
    #[serde(borrow)]
    pub resource_spans: Vec<ResourceSpans<'a>>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ResourceSpans<'a> {
    #[serde(borrow)]
    pub resource: Option<Resource<'a>>,
    #[serde(borrow, default)]
    pub scope_spans: Vec<ScopeSpans<'a>>,
}

#[derive(Debug, PartialEq, Deserialize)]
pub struct Resource<'a> {
    #[serde(borrow, default)]
    pub attributes: Vec<KeyValue<'a>>,
}

#[derive(Debug, PartialEq, Deserialize)]
pub struct ScopeSpans<'a> {
    #[serde(borrow, default)]
    pub spans: Vec<Span<'a>>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Span<'a> {
    pub trace_id: Id<16>,
    pub span_id: Id<8>,
    pub parent_span_id: Option<Id<8>>,
    pub trace_state: Option<Cow<'a, str>>,
    #[serde(borrow, default)]
    pub name: Cow<'a, str>,
    #[serde(default)]
    pub kind: Integer,
    #[serde(default)]
    pub start_time_unix_nano: Integer,
    #[serde(default)]
    pub end_time_unix_nano: Integer,
    #[serde(borrow, default)]
    pub attributes: Vec<KeyValue<'a>>,
    pub status: Option<Status>,
}

#[derive(Debug, PartialEq, Deserialize)]
pub struct Status {
    #[serde(default)]
    pub code: Integer,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(from = "WrittenPair<'a>")]
pub struct KeyValue<'a> {
    #[serde(borrow)]
    pub key: Cow<'a, str>,
    pub value: Value<'a>,
}

/// Any value that is not a count is text, as people would read it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Value<'a> {
    Text(#[serde(borrow)] Cow<'a, str>),
    Number(u64),
}

#[derive(Deserialize)]
struct WrittenPair<'a> {
    #[serde(borrow, default)]
    key: Cow<'a, str>,
    #[serde(borrow)]
    value: Option<AnyValue<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct AnyValue<'a> {
    #[serde(borrow)]
    string_value: Option<Text<'a>>,
    int_value: Option<Integer>,
    bool_value: Option<bool>,
    double_value: Option<f64>,
    #[serde(borrow)]
    bytes_value: Option<Text<'a>>,
    array_value: Option<Box<List<AnyValue<'a>>>>,
    kvlist_value: Option<Box<List<KeyValue<'a>>>>,
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Deserialize)]
struct List<T> {
    #[serde(default = "Vec::new")]
    values: Vec<T>,
}

impl Document<'_> {
    pub(super) fn without_spans(self) -> Document<'static> {
        let owned = |KeyValue { key, value }: KeyValue| KeyValue {
            key: key.into_owned().into(),
            value: match value {
                Value::Text(text) => Value::Text(text.into_owned().into()),
                Value::Number(number) => Value::Number(number),
            },
        };
        let group = |group: ResourceSpans| ResourceSpans {
            resource: group
                .resource
                .map(|it| Resource { attributes: it.attributes.into_iter().map(owned).collect() }),
            scope_spans: group
                .scope_spans
                .iter()
                .map(|_| ScopeSpans { spans: Vec::new() })
                .collect(),
        };
        Document { resource_spans: self.resource_spans.into_iter().map(group).collect() }
    }
}

impl Value<'_> {
    pub fn number(&self) -> Option<u64> {
        if let Self::Number(number) = self { Some(*number) } else { None }
    }

    pub fn text(&self) -> Cow<'_, str> {
        match self {
            Self::Text(text) => Cow::Borrowed(text),
            Self::Number(number) => number.to_string().into(),
        }
    }
}

impl<'a> From<WrittenPair<'a>> for KeyValue<'a> {
    fn from(WrittenPair { key, value }: WrittenPair<'a>) -> Self {
        let number = value.as_ref().and_then(|value| value.int_value?.0.try_into().ok());
        let text = || Value::Text(value.as_ref().map(AnyValue::text).unwrap_or_default());
        Self { key, value: number.map_or_else(text, Value::Number) }
    }
}

impl<'a> AnyValue<'a> {
    fn text(&self) -> Cow<'a, str> {
        if let Some(Text(text)) = self.string_value.as_ref().or(self.bytes_value.as_ref()) {
            return text.clone();
        }
        let scalars = [
            self.int_value.map(|Integer(number)| number.to_string()),
            self.bool_value.map(|truth| truth.to_string()),
            self.double_value.map(|number| number.to_string()),
        ];
        let items = self.array_value.iter().flat_map(|list| &list.values);
        let pairs = self.kvlist_value.iter().flat_map(|list| &list.values);
        let parts = (scalars.into_iter().flatten())
            .chain(items.map(|item| item.text().into_owned()))
            .chain(pairs.map(|pair| format!("{}={}", pair.key, pair.value.text())));
        parts.collect::<Vec<_>>().join(", ").into()
    }
}

/// Written as a number or as text. It holds both signed and unsigned 64 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Integer(i128);

impl Integer {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let number = text.parse::<u64>().map(i128::from);
        number.or_else(|_| text.parse::<i64>().map(i128::from)).map(Self).ok()
    }

    pub fn unsigned(self) -> u64 {
        self.0.try_into().unwrap_or(0)
    }
}

impl<'de> Deserialize<'de> for Integer {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Either;
        impl Visitor<'_> for Either {
            type Value = Integer;

            fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
                out.write_str("an integer")
            }

            fn visit_u64<E>(self, number: u64) -> Result<Integer, E> {
                Ok(Integer(number.into()))
            }

            fn visit_i64<E>(self, number: i64) -> Result<Integer, E> {
                Ok(Integer(number.into()))
            }

            fn visit_str<E: Error>(self, text: &str) -> Result<Integer, E> {
                Integer::parse(text)
                    .ok_or_else(|| E::custom("a number is not an integer of 64 bits"))
            }
        }
        from.deserialize_any(Either)
    }
}

/// Written in hex. The empty text is all zeroes, which stands for none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Id<const BYTES: usize>(pub [u8; BYTES]);

impl<'de, const BYTES: usize> Deserialize<'de> for Id<BYTES> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Self::parse(&Text::deserialize(from)?.0)
            .ok_or_else(|| D::Error::custom(format!("an id is not {} hex digits", 2 * BYTES)))
    }
}

impl<const BYTES: usize> Id<BYTES> {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let mut id = [0; BYTES];
        (text.is_empty() || const_hex::decode_to_slice(text, &mut id).is_ok()).then_some(Self(id))
    }
}
