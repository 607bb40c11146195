//! OTLP over HTTP, as protobuf.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, Uri, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::{client::legacy, rt::TokioExecutor};
use prost::Message;

use super::{
    Destination, Header,
    tls::Connector,
    transport::{Outcome, SendError, Signal, USER_AGENT},
};

const LARGEST_RESPONSE: usize = 4 << 20;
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
        let of_metrics = destination.endpoint.metrics_uri().filter(|_| signal == Signal::Metrics);
        Self {
            client,
            uri: of_metrics.unwrap_or_else(|| destination.endpoint.traces_uri()),
            headers,
        }
    }

    pub async fn send(&self, body: Bytes) -> Outcome {
        let mut request = Request::new(Full::from(body));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.uri.clone();
        *request.headers_mut() = self.headers.clone();
        let response =
            self.client.request(request).await.map_err(|error| SendError::connection(&error))?;
        let (head, body) = response.into_parts();
        let body = Limited::new(body, LARGEST_RESPONSE).collect().await.map(|body| body.to_bytes());
        if head.status.is_success() {
            // The status says that the spans arrived, whatever became of the details.
            return Ok(body.ok().and_then(|body| Message::decode(body).ok()).unwrap_or_default());
        }
        Err(SendError {
            cause: format!("it answered HTTP {}", head.status),
            answered: true,
            retryable: RETRYABLE.contains(&head.status.as_u16()),
            wait: head
                .headers
                .get(header::RETRY_AFTER)
                .and_then(|value| retry_after(value.to_str().ok()?, SystemTime::now())),
        })
    }
}

fn retry_after(value: &str, now: SystemTime) -> Option<Duration> {
    let date = || httpdate::parse_http_date(value).ok()?.duration_since(now).ok();
    value.trim().parse().ok().map(Duration::from_secs).or_else(date)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let wait = |value| retry_after(value, SystemTime::UNIX_EPOCH).map(|wait| wait.as_secs());
        assert_eq!(
            [wait("7"), wait("Thu, 01 Jan 1970 00:01:00 GMT"), wait("soon")],
            [Some(7), Some(60), None]
        );
    }
}
