//! Reads the other spellings that protobuf's JSON mapping allows, and that other tools write:
//! `null` for any field, `snake_case` names, enums by name, ids in base64, and `"NaN"`.
//!
//! It rewrites a document into the one spelling that the strict parsers take. That is slow, so it
//! is used only when they fail. The result is a TOML value, which unlike JSON can hold a NaN.

use base64::{
    Engine,
    alphabet::STANDARD,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use opentelemetry_proto::tonic::trace::v1::{span::SpanKind, status::StatusCode};
use serde_json::{Map, Value as Json};
use toml::{Table, Value};

/// The names of the list of resources: OTLP's two, and Tempo's.
const RESOURCE_LISTS: [&str; 3] = ["resourceSpans", "resource_spans", "batches"];
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Returns one `ExportTraceServiceRequest` with the resources of all the documents in `text`.
pub fn normalise(text: &str) -> Result<Value, String> {
    let mut resources = None;
    for document in serde_json::Deserializer::from_str(text).into_iter() {
        collect(document.map_err(|error| super::json::explain(&error))?, &mut resources)?;
    }
    let resources = resources.ok_or("it has no list of resourceSpans")?;
    Ok(Table::from_iter([("resourceSpans".into(), Value::Array(resources))]).into())
}

/// Looks inside arrays and envelopes, such as the `result` of Jaeger's API.
fn collect(document: Json, into: &mut Option<Vec<Value>>) -> Result<(), String> {
    let fields = match document {
        Json::Array(items) => return items.into_iter().try_for_each(|item| collect(item, into)),
        Json::Object(fields) => fields,
        _ => return Ok(()),
    };
    for (name, value) in fields {
        match value {
            _ if !RESOURCE_LISTS.contains(&&*name) => collect(value, into)?,
            Json::Null => _ = into.get_or_insert_default(),
            Json::Array(resources) => {
                let resources = resources.into_iter().filter_map(|it| convert("", it));
                let resources = resources.map(with_scopes).collect::<Result<Vec<_>, _>>()?;
                into.get_or_insert_default().extend(resources);
            }
            _ => return Err(format!("{name} is not a list")),
        }
    }
    Ok(())
}

/// Unknown fields are ignored, as OTLP asks, but not if the spans are in one.
fn with_scopes(resource: Value) -> Result<Value, String> {
    let has_spans = |list: &Value| {
        list.as_array().is_some_and(|items| items.iter().any(|it| it.get("spans").is_some()))
    };
    let mut fields = resource.as_table().into_iter().flatten();
    match fields.find(|(name, it)| *name == "spans" || *name != "scopeSpans" && has_spans(it)) {
        Some((name, _)) => Err(format!("its spans are under {name}, not under scopeSpans")),
        None => Ok(resource),
    }
}

/// `field` is the name that the value has in its message. A `null` gives nothing.
fn convert(field: &str, value: Json) -> Option<Value> {
    Some(match value {
        Json::Null => return None,
        Json::Bool(truth) => truth.into(),
        Json::Array(items) => {
            Value::Array(items.into_iter().filter_map(|it| convert("", it)).collect())
        }
        Json::Object(fields) => message(field, fields).into(),
        Json::Number(number) => scalar(field, number.to_string(), true),
        Json::String(text) => scalar(field, text, false),
    })
}

fn message(field: &str, fields: Map<String, Json>) -> Table {
    let mut table = Table::new();
    if matches!(field, "arrayValue" | "kvlistValue") {
        table.insert("values".into(), Value::Array(Vec::new()));
    }
    for (name, value) in fields {
        let name = match camel_case(&name) {
            // The names from before OTLP 0.15.
            old if old == "instrumentationLibrarySpans" => "scopeSpans".into(),
            old if old == "instrumentationLibrary" => "scope".into(),
            name => name,
        };
        table.extend(convert(&name, value).map(|value| (name, value)));
    }
    table
}

fn camel_case(name: &str) -> String {
    let mut words = name.split('_');
    let mut camel = words.next().unwrap_or_default().to_owned();
    for mut letters in words.map(str::chars) {
        camel.extend(
            letters.next().map(|first| first.to_ascii_uppercase()).into_iter().chain(letters),
        );
    }
    camel
}

/// A value that makes no sense stays as it is, for the strict parser to name.
fn scalar(field: &str, text: String, is_number: bool) -> Value {
    let whole = || {
        let float = || text.parse::<f64>().ok().filter(|it| it.fract() == 0.0).map(|it| it as i128);
        text.parse::<i128>().ok().or_else(float)
    };
    let small = || Some(Value::Integer(whole()?.try_into().ok()?));
    let base64 = || BASE64.decode(text.replace('-', "+").replace('_', "/")).ok();
    let converted = match field {
        "traceId" | "spanId" | "parentSpanId" => {
            let size = if field == "traceId" { 16 } else { 8 };
            base64().filter(|id| id.len() == size).map(|id| const_hex::encode(id).into())
        }
        "bytesValue" => base64().map(|bytes| BASE64.encode(bytes).into()),
        "kind" => SpanKind::from_str_name(&text).map(|kind| (kind as i32).into()).or_else(small),
        "code" => StatusCode::from_str_name(&text).map(|code| (code as i32).into()).or_else(small),
        "doubleValue" => text.parse().ok().map(Value::Float),
        _ if field == "intValue" || field.ends_with("UnixNano") => {
            whole().map(|number| number.to_string().into())
        }
        _ if is_number || field == "flags" || field.ends_with("Count") => small(),
        _ => None,
    };
    converted.unwrap_or(text.into())
}
