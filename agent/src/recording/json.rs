//! The parts of OTLP/JSON that an analysis needs, borrowed from the line for speed.

use std::{borrow::Cow, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{Error, Visitor},
};

pub const SERVER_KIND: u64 = 2;
pub const ERROR_STATUS: u64 = 2;

pub fn parse(line: &[u8]) -> Result<Document<'_>, String> {
    let text = str::from_utf8(line).map_err(|error| error.to_string())?;
    serde_json::from_str(text).map_err(|error| explain(&error))
}

/// Without serde's line number, which counts within the one line.
pub fn explain(error: &serde_json::Error) -> String {
    error.to_string().replace(" at line 1 column", " at column")
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Document<'a> {
    #[serde(borrow)]
    pub resource_spans: Vec<ResourceSpans<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ResourceSpans<'a> {
    #[serde(borrow)]
    pub resource: Option<Resource<'a>>,
    #[serde(borrow, default)]
    pub scope_spans: Vec<ScopeSpans<'a>>,
}

#[derive(Deserialize)]
pub struct Resource<'a> {
    #[serde(borrow, default)]
    pub attributes: Vec<KeyValue<'a>>,
}

#[derive(Deserialize)]
pub struct ScopeSpans<'a> {
    #[serde(borrow, default)]
    pub spans: Vec<Span<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Span<'a> {
    pub trace_id: Id<16>,
    pub span_id: Id<8>,
    pub parent_span_id: Option<Id<8>>,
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

#[derive(Deserialize)]
pub struct Status {
    #[serde(default)]
    pub code: Integer,
}

#[derive(Deserialize)]
pub struct KeyValue<'a> {
    #[serde(borrow)]
    pub key: Cow<'a, str>,
    #[serde(borrow)]
    pub value: Option<AnyValue<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AnyValue<'a> {
    #[serde(borrow)]
    string_value: Option<Text<'a>>,
    int_value: Option<Integer>,
    bool_value: Option<bool>,
    double_value: Option<Box<serde_json::Value>>,
    bytes_value: Option<Box<serde_json::Value>>,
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

impl KeyValue<'_> {
    pub fn number(&self) -> Option<u64> {
        self.value.as_ref()?.int_value?.0.try_into().ok()
    }

    /// Any value, as people would read it.
    pub fn text(&self) -> Cow<'_, str> {
        self.value.as_ref().map(AnyValue::text).unwrap_or_default()
    }
}

impl AnyValue<'_> {
    fn text(&self) -> Cow<'_, str> {
        if let Some(Text(text)) = &self.string_value {
            return Cow::Borrowed(text);
        }
        let scalars = [
            self.int_value.map(|Integer(number)| number.to_string()),
            self.bool_value.map(|truth| truth.to_string()),
            (self.double_value.as_ref().or(self.bytes_value.as_ref()))
                .map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned)),
        ];
        let items = self.array_value.iter().flat_map(|list| &list.values);
        let pairs = self.kvlist_value.iter().flat_map(|list| &list.values);
        let parts = (scalars.into_iter().flatten())
            .chain(items.map(|item| item.text().into_owned()))
            .chain(pairs.map(|pair| format!("{}={}", pair.key, pair.text())));
        parts.collect::<Vec<_>>().join(", ").into()
    }
}

/// Written as a number or as text. It holds both signed and unsigned 64 bits.
#[derive(Clone, Copy, Default)]
pub struct Integer(i128);

impl Integer {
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
                let number = text.parse::<u64>().map(i128::from);
                number
                    .or_else(|_| text.parse::<i64>().map(i128::from))
                    .map(Integer)
                    .map_err(E::custom)
            }
        }
        from.deserialize_any(Either)
    }
}

/// Written in hex. The empty text is all zeroes, which stands for none.
#[derive(Clone, Copy)]
pub struct Id<const BYTES: usize>(pub [u8; BYTES]);

impl<'de, const BYTES: usize> Deserialize<'de> for Id<BYTES> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let (Text(text), mut id) = (Text::deserialize(from)?, [0; BYTES]);
        if !text.is_empty() {
            const_hex::decode_to_slice(&*text, &mut id)
                .map_err(|_| D::Error::custom(format!("an id is not {} hex digits", 2 * BYTES)))?;
        }
        Ok(Self(id))
    }
}
