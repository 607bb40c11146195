//! A connection to another agent.

use std::{io, net::SocketAddr, time::Duration};

use borehole_model::text::{bounded, with_causes};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use prost::Message;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_stream::Stream;
use tonic::{Code, Request, Status, Streaming, body::Body, client::Grpc};
use tonic_prost::ProstCodec;

use super::wire::{self, DecisionBatch, Json, Receipt};
use crate::{
    control::{Answer, Request as Control},
    peer_secret::{Secret, Tls},
    query::{Query, Reply},
    tap::{CaptureRequest, Chunk},
};

pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// A connection is given up after twice this much silence.
pub const KEEP_ALIVE: Duration = Duration::from_secs(15);
const MAX_ANSWER_SIZE: usize = 64 << 20;

#[derive(Clone)]
pub struct Connection {
    address: SocketAddr,
    sender: SendRequest<Body>,
}

/// Why a call failed, in words that name the fix.
pub fn explain(status: &Status) -> String {
    match (status.code(), std::error::Error::source(status)) {
        (Code::Unimplemented, _) => {
            "it runs another version of borehole; upgrade the older one".into()
        }
        (_, Some(cause)) => match with_causes(cause) {
            // The cause has lost its type on the way, and its text reads like a fault of TLS.
            causes if causes.contains("close_notify") => "it has stopped".into(),
            causes => format!("the connection broke ({causes})"),
        },
        _ => bounded(status.message().as_bytes(), 500),
    }
}

fn explain_handshake(error: &io::Error) -> String {
    match error.get_ref().and_then(|cause| cause.downcast_ref::<rustls::Error>()) {
        Some(rustls::Error::InvalidCertificate(_)) => {
            "it has another secret; give every node the same --peer-secret".into()
        }
        _ => format!("it is not an agent's peer port ({error}); check the address"),
    }
}

impl Connection {
    /// For a command. Also returns the agent's id, which tells when two addresses are one agent's.
    pub async fn greet(address: SocketAddr, secret: &Secret) -> Result<(Self, u64), String> {
        let connection = Self::open(address, &secret.tls()).await?;
        let greeting = DecisionBatch { asked_at: Some(0), ..DecisionBatch::default() };
        let receipt =
            async { connection.exchange(tokio_stream::once(greeting)).await?.message().await };
        match tokio::time::timeout(HANDSHAKE_TIMEOUT, receipt).await {
            Ok(Ok(Some(receipt))) => Ok((connection, receipt.agent)),
            Ok(Err(status)) => Err(explain(&status)),
            _ => Err("it does not answer".into()),
        }
    }

    pub(super) async fn open(address: SocketAddr, tls: &Tls) -> Result<Self, String> {
        let open = async {
            let socket = TcpStream::connect(address).await.map_err(|error| {
                format!("{error}; check that an agent runs there with --peer-listen")
            })?;
            let _ = socket.set_nodelay(true);
            let connector = TlsConnector::from(tls.client.clone());
            let stream = connector.connect(address.ip().into(), socket).await;
            let stream = TokioIo::new(stream.map_err(|error| explain_handshake(&error))?);
            let mut builder = Builder::new(TokioExecutor::new());
            builder
                .timer(TokioTimer::new())
                .keep_alive_interval(KEEP_ALIVE)
                .keep_alive_timeout(KEEP_ALIVE);
            let handshake = builder.max_send_buf_size(16 << 10).handshake(stream).await;
            let (sender, driver) = handshake.map_err(|error| with_causes(&error))?;
            tokio::spawn(driver);
            Ok(Self { address, sender })
        };
        let opened = tokio::time::timeout(HANDSHAKE_TIMEOUT, open).await;
        opened.unwrap_or_else(|_| {
            Err("it does not answer; check the address and the firewall".into())
        })
    }

    pub(super) async fn call<Q: Message + 'static, A: Message + Default + 'static>(
        &self,
        path: &'static str,
        requests: impl Stream<Item = Q> + Send + 'static,
    ) -> Result<Streaming<A>, Status> {
        let mut sender = self.sender.clone();
        let origin = format!("https://{}", self.address).parse().unwrap_or_default();
        let service = tower::service_fn(move |request| sender.send_request(request));
        let mut client =
            Grpc::with_origin(service, origin).max_decoding_message_size(MAX_ANSWER_SIZE);
        let path = http::uri::PathAndQuery::from_static(path);
        Ok(client
            .streaming(Request::new(requests), path, ProstCodec::default())
            .await?
            .into_inner())
    }

    pub(super) async fn exchange(
        &self,
        letters: impl Stream<Item = DecisionBatch> + Send + 'static,
    ) -> Result<Streaming<Receipt>, Status> {
        self.call(wire::EXCHANGE, letters).await
    }

    pub async fn configure(&self, request: &Control) -> Result<Answer, String> {
        let text = serde_json::to_vec(request).map_err(|error| error.to_string())?;
        let answer = async {
            self.call(wire::CONFIGURE, tokio_stream::once(Json { text })).await?.message().await
        };
        let answer: Option<Json> = answer.await.map_err(|status| explain(&status))?;
        let answer = answer.and_then(|answer| serde_json::from_slice(&answer.text).ok());
        answer.ok_or_else(|| explain(&Status::unimplemented("")))
    }

    pub async fn query(&self, query: &Query) -> Result<Replies, String> {
        let text = serde_json::to_vec(query).map_err(|error| error.to_string())?;
        let replies = self.call(wire::QUERY, tokio_stream::once(Json { text })).await;
        replies.map(Replies).map_err(|status| explain(&status))
    }

    /// The capture ends a moment after `openings` does.
    pub async fn capture(
        &self,
        openings: impl Stream<Item = CaptureRequest> + Send + 'static,
    ) -> Result<Chunks, String> {
        self.call(wire::CAPTURE, openings).await.map(Chunks).map_err(|status| explain(&status))
    }
}

pub struct Replies(Streaming<Json>);

impl Replies {
    pub async fn next(&mut self) -> Result<Option<Reply<'static>>, String> {
        let reply = self.0.message().await.map_err(|status| explain(&status))?;
        let unknown = || explain(&Status::unimplemented(""));
        reply.map(|json| Reply::decode(json.text).ok_or_else(unknown)).transpose()
    }
}

pub struct Chunks(Streaming<Chunk>);

impl Chunks {
    pub async fn next(&mut self) -> Result<Option<Chunk>, String> {
        self.0.message().await.map_err(|status| explain(&status))
    }
}
