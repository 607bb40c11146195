//! OTLP over gRPC.

use std::error::Error;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Uri};
use http_body_util::Full;
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, trace_service_client::TraceServiceClient,
};
use tonic::{
    Code, Request, Status, body::Body, codec::CompressionEncoding, metadata::MetadataMap,
    transport::Channel,
};
use tonic_types::StatusExt;
use tower::ServiceExt;

use super::{
    Destination, Header,
    tls::Connector,
    transport::{Outcome, SendError, Signal, USER_AGENT},
};

const METRICS_METHOD: &str = "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export";
const RETRYABLE: [Code; 6] = [
    Code::Cancelled,
    Code::DeadlineExceeded,
    Code::Aborted,
    Code::OutOfRange,
    Code::Unavailable,
    Code::DataLoss,
];

pub struct Client {
    channel: Channel,
    headers: HeaderMap,
    gzip: bool,
    signal: Signal,
}

impl Client {
    pub fn new(destination: &Destination, connector: Connector, signal: Signal) -> Self {
        let endpoint = Channel::builder(destination.endpoint.uri().clone());
        let endpoint = endpoint.clone().user_agent(USER_AGENT).unwrap_or(endpoint);
        let mut headers: HeaderMap =
            destination.headers.iter().cloned().map(|Header(name, value)| (name, value)).collect();
        if destination.gzip {
            headers.insert("grpc-encoding", HeaderValue::from_static("gzip"));
        }
        Self {
            channel: endpoint.connect_with_connector_lazy(connector),
            headers,
            gzip: destination.gzip,
            signal,
        }
    }

    /// tonic would encode the message itself, and compress it at a slow level. So it is given an
    /// empty one, whose frame is replaced.
    pub async fn send(&self, message: Bytes) -> Outcome {
        let length = (message.len() as u32).to_be_bytes();
        let frame = Bytes::from([&[self.gzip.into()][..], &length, &message].concat());
        let channel = self.channel.clone().map_request(|mut request: http::Request<Body>| {
            if self.signal == Signal::Metrics {
                *request.uri_mut() = Uri::from_static(METRICS_METHOD);
            }
            request.map(|_| Body::new(Full::new(frame.clone())))
        });
        let mut request = Request::new(ExportTraceServiceRequest::default());
        *request.metadata_mut() = MetadataMap::from_headers(self.headers.clone());
        // Collectors answer in the encoding of the request.
        let mut client =
            TraceServiceClient::new(channel).accept_compressed(CompressionEncoding::Gzip);
        let response = client.export(request).await;
        response.map(tonic::Response::into_inner).map_err(|status| failure(&status))
    }
}

fn failure(status: &Status) -> SendError {
    // Only a status that tonic made from a broken connection has a source.
    if let Some(cause) = status.source() {
        return SendError::connection(cause);
    }
    let advice = status.get_details_retry_info();
    SendError {
        cause: format!(
            "it answered {:?}: {}",
            status.code(),
            borehole_model::text::bounded(status.message().as_bytes(), 200)
        ),
        answered: true,
        is_untrusted: false,
        retryable: RETRYABLE.contains(&status.code())
            || (status.code() == Code::ResourceExhausted && advice.is_some()),
        wait: advice.and_then(|advice| advice.retry_delay),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tonic_types::ErrorDetails;

    use super::*;

    #[test]
    fn exhaustion_is_retried_only_when_the_collector_says_when() {
        assert!(failure(&Status::unavailable("")).retryable);
        assert!(!failure(&Status::invalid_argument("")).retryable);
        assert!(!failure(&Status::resource_exhausted("")).retryable);
        let wait = Some(Duration::from_secs(3));
        let advised = failure(&Status::with_error_details(
            Code::ResourceExhausted,
            "",
            ErrorDetails::with_retry_info(wait),
        ));
        assert_eq!((advised.retryable, advised.wait), (true, wait));
    }
}
