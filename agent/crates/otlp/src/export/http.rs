//! OTLP over HTTP, as protobuf.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, Uri, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::{client::legacy, rt::TokioExecutor};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceResponse,
};
use prost::Message;

use super::{
    Destination, Header,
    tls::Connector,
    transport::{Outcome, SendError, Signal, USER_AGENT},
};

const MAX_RESPONSE_SIZE: usize = 4 << 20;
/// The longest text that is taken for an answer such as `OK` or `Accepted`.
const MAX_PLAIN_ANSWER: usize = 32;
const RETRYABLE: [u16; 4] = [429, 502, 503, 504];

pub struct Client {
    client: legacy::Client<Connector, Full<Bytes>>,
    uri: Uri,
    headers: HeaderMap,
}

impl Client {
    pub fn new(destination: &Destination, connector: Connector, signal: Signal) -> Self {
        let mut headers: HeaderMap =
            destination.headers.iter().cloned().map(|Header(name, value)| (name, value)).collect();
        headers.entry(header::USER_AGENT).or_insert(HeaderValue::from_static(USER_AGENT));
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/x-protobuf"));
        if destination.gzip {
            headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        }
        let client = legacy::Client::builder(TokioExecutor::new()).build(connector);
        let path = if signal == Signal::Metrics { "/v1/metrics" } else { "/v1/traces" };
        Self { client, uri: destination.endpoint.uri_with_default(path), headers }
    }

    pub async fn send(&self, body: Bytes) -> Outcome {
        let mut request = Request::new(Full::from(body));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.uri.clone();
        *request.headers_mut() = self.headers.clone();
        let response =
            self.client.request(request).await.map_err(|error| SendError::connection(&error))?;
        let (head, body) = response.into_parts();
        let body =
            Limited::new(body, MAX_RESPONSE_SIZE).collect().await.map(|body| body.to_bytes());
        if head.status.is_success() {
            let content_type = head.headers.get(header::CONTENT_TYPE);
            let content_type = content_type.and_then(|it| it.to_str().ok()).unwrap_or_default();
            let receipt = match body {
                Ok(body) => receipt(content_type, &body),
                // The status says that the spans arrived, whatever became of the details.
                Err(_) => (!content_type.contains("html")).then(Default::default),
            };
            return receipt.ok_or_else(|| {
                let status = head.status;
                SendError::unanswered(format!(
                    "it answered HTTP {status} with a web page, not with OTLP"
                ))
            });
        }
        Err(SendError {
            cause: format!("it answered HTTP {}", head.status),
            answered: true,
            is_untrusted: false,
            retryable: RETRYABLE.contains(&head.status.as_u16()),
            wait: head
                .headers
                .get(header::RETRY_AFTER)
                .and_then(|value| retry_after(value.to_str().ok()?, SystemTime::now())),
        })
    }
}

/// Reads the body of a 2xx. Besides protobuf, real collectors answer with nothing, JSON or `OK`.
/// Anything else comes from a web interface or a login page, which has dropped the request.
fn receipt(content_type: &str, body: &[u8]) -> Option<ExportTraceServiceResponse> {
    let text = body.trim_ascii();
    if text.starts_with(b"<") || content_type.contains("html") && text.len() > MAX_PLAIN_ANSWER {
        return None;
    }
    let as_json = || {
        let json: serde_json::Value = serde_json::from_slice(text).ok()?;
        let partial = &json["partialSuccess"];
        let partial_success = Some(ExportTracePartialSuccess {
            rejected_spans: partial["rejectedSpans"]
                .to_string()
                .trim_matches('"')
                .parse()
                .unwrap_or(0),
            error_message: partial["errorMessage"].as_str().unwrap_or_default().into(),
        });
        Some(ExportTraceServiceResponse { partial_success })
    };
    let is_plain = text.len() <= MAX_PLAIN_ANSWER || content_type.contains("protobuf");
    Message::decode(body).ok().or_else(as_json).or(is_plain.then(Default::default))
}

fn retry_after(value: &str, now: SystemTime) -> Option<Duration> {
    let date = || httpdate::parse_http_date(value).ok()?.duration_since(now).ok();
    value.trim().parse().ok().map(Duration::from_secs).or_else(date)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_no_receipt_and_what_real_collectors_answer_is() {
        let rejected = |kind, body: &[u8]| {
            receipt(kind, body).map(|it| it.partial_success.unwrap_or_default().rejected_spans)
        };
        for (kind, body) in
            [("", ""), ("text/html", ""), ("text/plain", "OK\n"), ("application/json", "{}")]
        {
            assert_eq!(rejected(kind, body.as_bytes()), Some(0), "{body}");
        }
        assert_eq!(rejected("application/x-protobuf", &[10, 2, 8, 3]), Some(3));
        let json = br#"{"partialSuccess":{"rejectedSpans":"2","errorMessage":"too old"}}"#;
        assert_eq!(rejected("application/json", json), Some(2));
        for (kind, body) in [
            ("text/html", "\n<!doctype html><title>Sign in</title>"),
            ("", "<html></html>"),
            ("text/plain", "# HELP go_goroutines Number of goroutines that currently exist."),
        ] {
            assert_eq!(rejected(kind, body.as_bytes()), None, "{body}");
        }
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let wait = |value| retry_after(value, SystemTime::UNIX_EPOCH).map(|wait| wait.as_secs());
        assert_eq!(
            [wait("7"), wait("Thu, 01 Jan 1970 00:01:00 GMT"), wait("soon")],
            [Some(7), Some(60), None]
        );
    }
}
