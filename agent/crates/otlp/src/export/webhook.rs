//! Posts JSON to a URL, with the same TLS and proxies as the exporters.

use std::time::Duration;

use borehole_model::text::with_causes;
use bytes::Bytes;
use http::{Request, header};
use http_body_util::Full;
use hyper_util::{client::legacy, rt::TokioExecutor};

use super::{
    Destination, Endpoint, Header, OtlpEndpoint, Protocol, Tls,
    tls::{Connector, TlsError},
    transport::USER_AGENT,
};

const TIMEOUT: Duration = Duration::from_secs(5);

pub struct Webhook {
    client: legacy::Client<Connector, Full<Bytes>>,
    destination: Destination,
}

impl Webhook {
    pub fn new(endpoint: Endpoint, headers: Vec<Header>) -> Result<Self, TlsError> {
        let OtlpEndpoint { destination, connector } = OtlpEndpoint::new(Destination {
            endpoint,
            protocol: Protocol::Http,
            headers,
            tls: Tls::default(),
            gzip: false,
            timeout: TIMEOUT,
            resource: Vec::new(),
        })?;
        let client = legacy::Client::builder(TokioExecutor::new()).build(connector);
        Ok(Self { client, destination })
    }

    /// Its host and port. The rest of a webhook's URL is often a secret.
    pub fn host(&self) -> &str {
        self.destination.endpoint.uri().authority().map_or("", |it| it.as_str())
    }

    pub async fn post(&self, json: &serde_json::Value) -> Result<(), String> {
        let own = [(header::CONTENT_TYPE, "application/json"), (header::USER_AGENT, USER_AGENT)];
        let mut request = Request::post(self.destination.endpoint.uri());
        for (name, value) in own {
            request = request.header(name, value);
        }
        let mut request = request.body(json.to_string().into()).map_err(|it| it.to_string())?;
        let given = self.destination.headers.iter().cloned();
        request.headers_mut().extend(given.map(|Header(name, value)| (Some(name), value)));
        match tokio::time::timeout(self.destination.timeout, self.client.request(request)).await {
            Ok(Ok(response)) if response.status().is_success() => Ok(()),
            Ok(Ok(response)) => Err(format!("it answered HTTP {}", response.status())),
            Ok(Err(error)) => Err(with_causes(&error)),
            Err(_) => Err("it does not answer".into()),
        }
    }
}
