//! The peer port. Nothing of a connection is parsed beyond TLS until it has proved the secret.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use borehole_model::loss::Loss;
use hyper::{body::Incoming, server::conn::http2::Builder};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use prost::Message;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
};
use tokio_rustls::TlsAcceptor;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming, body::Body, server::Grpc};
use tonic_prost::ProstCodec;

use super::{
    dial::{HANDSHAKE_TIMEOUT, KEEP_ALIVE},
    mesh::{MAX_PEERS, Shared},
    wire::{self, DecisionBatch, Json, Receipt},
};
use crate::{
    control::{Answer, Request as Control},
    query::{Query, Reply},
    tap::{CaptureRequest, Chunk, RemoteCapture},
};

/// Strangers can use up these, and no more.
const MAX_HANDSHAKES: usize = 256;
/// Of those that read the disk.
const MAX_QUERIES: usize = 4;
const COMPLAINT_PERIOD: Duration = Duration::from_secs(60);

/// What only `run` answers.
pub trait Answers: Send + Sync {
    fn control(&self, request: Control) -> Answer;
    /// `send` waits for room, and returns whether the asker is still there.
    fn query(&self, query: Query, send: &mut dyn FnMut(Reply) -> bool) -> Result<(), String>;
}

pub type Answerer = Arc<dyn Answers>;
type Replies<A> = mpsc::Sender<Result<A, Status>>;

pub async fn accept(listener: TcpListener, shared: Arc<Shared>) {
    let [handshakes, connections] =
        [MAX_HANDSHAKES, 2 * MAX_PEERS].map(|most| Arc::new(Semaphore::new(most)));
    loop {
        let permits =
            (handshakes.clone().acquire_owned().await, connections.clone().acquire_owned().await);
        let (Ok(handshake), Ok(connection)) = permits else { return };
        let Ok((socket, from)) = listener.accept().await else {
            // Most likely descriptors have run out.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let served = serve(socket, from, handshake, shared.clone());
        tokio::spawn(async { (served.await, drop(connection)) });
    }
}

async fn serve(
    socket: TcpStream,
    from: SocketAddr,
    handshake: OwnedSemaphorePermit,
    shared: Arc<Shared>,
) {
    let _ = socket.set_nodelay(true);
    let accepted = TlsAcceptor::from(shared.tls.server.clone()).accept(socket);
    let Ok(Ok(stream)) = tokio::time::timeout(HANDSHAKE_TIMEOUT, accepted).await else {
        shared.losses.add(Loss::PeerRefused, 1);
        let last = &mut shared.lock().last_complaint;
        if last.is_none_or(|last| last.elapsed() > COMPLAINT_PERIOD) {
            *last = Some(Instant::now());
            log::warn!(
                "refused {} on the peer port; if it is an agent, give it the same --peer-secret",
                from.ip()
            );
        }
        return;
    };
    drop(handshake);
    let service = hyper::service::service_fn(|request| route(request, from, shared.clone()));
    let mut builder = Builder::new(TokioExecutor::new());
    builder.timer(TokioTimer::new()).keep_alive_interval(KEEP_ALIVE).keep_alive_timeout(KEEP_ALIVE);
    let _ = builder.max_concurrent_streams(4).serve_connection(TokioIo::new(stream), service).await;
}

async fn route(
    request: http::Request<Incoming>,
    from: SocketAddr,
    shared: Arc<Shared>,
) -> Result<http::Response<Body>, Infallible> {
    Ok(match request.uri().path() {
        wire::EXCHANGE => {
            stream(request, move |asked, to| exchange(asked, to, shared.clone())).await
        }
        wire::CONFIGURE => {
            stream(request, move |asked, to| configure(asked, to, from, shared.clone())).await
        }
        wire::CAPTURE => {
            stream(request, move |asked, to| capture(asked, to, from, shared.clone())).await
        }
        wire::QUERY => stream(request, move |asked, to| query(asked, to, shared.clone())).await,
        _ => Status::unimplemented("").into_http(),
    })
}

/// Serves a call whose requests and answers are both streams.
async fn stream<Q, A, Work>(
    request: http::Request<Incoming>,
    work: impl Fn(Streaming<Q>, Replies<A>) -> Work + Send,
) -> http::Response<Body>
where
    Q: Message + Default + 'static,
    A: Message + 'static,
    Work: Future<Output: Send> + Send + 'static,
{
    let service = tower::service_fn(move |request: Request<Streaming<Q>>| {
        let (to, answers) = mpsc::channel(2);
        tokio::spawn(work(request.into_inner(), to));
        std::future::ready(Ok::<_, Status>(Response::new(ReceiverStream::new(answers))))
    });
    let mut server =
        Grpc::new(ProstCodec::default()).max_decoding_message_size(wire::MAX_REQUEST_SIZE);
    server.streaming(service, request).await
}

async fn exchange(
    mut letters: Streaming<DecisionBatch>,
    to: Replies<Receipt>,
    shared: Arc<Shared>,
) -> Option<()> {
    loop {
        let letter = letters.message().await.ok()??;
        shared.receive(&letter);
        if let Some(asked_at) = letter.asked_at {
            let callees = shared.lock().own_callees.clone();
            let receipt = Receipt { agent: shared.id, asked_at, clock: (shared.clock)(), callees };
            to.send(Ok(receipt)).await.ok()?;
        }
    }
}

async fn configure(
    mut requests: Streaming<Json>,
    to: Replies<Json>,
    from: SocketAddr,
    shared: Arc<Shared>,
) -> Option<()> {
    let request = serde_json::from_slice(&requests.message().await.ok()??.text);
    let answer = match (request, shared.answerer.clone()) {
        (Ok(request @ (Control::Set { .. } | Control::Reset { .. })), Some(answer)) => {
            log::info!("{} asks for a change of settings", from.ip());
            tokio::task::spawn_blocking(move || answer.control(request)).await.ok()?
        }
        (Ok(Control::Status), Some(answer)) => {
            tokio::task::spawn_blocking(move || answer.control(Control::Status)).await.ok()?
        }
        (_, None) => Answer::Refused("only `borehole run` takes changes".into()),
        _ => Answer::Refused("the request is from another version of borehole".into()),
    };
    to.send(Ok(Json { text: serde_json::to_vec(&answer).ok()? })).await.ok()
}

async fn query(
    mut requests: Streaming<Json>,
    to: Replies<Json>,
    shared: Arc<Shared>,
) -> Option<()> {
    static QUERIES: Semaphore = Semaphore::const_new(MAX_QUERIES);
    let query = serde_json::from_slice::<Query>(&requests.message().await.ok()??.text);
    let place = QUERIES.try_acquire().ok();
    let outcome = match (query, shared.answerer.clone()) {
        (Err(_), _) => {
            Err("the query is from another version of borehole; upgrade the older one".into())
        }
        (_, None) => Err("only `borehole run` keeps a history".into()),
        (Ok(query), _) if query.reads_disk() && place.is_none() => {
            Err(format!("it is answering {MAX_QUERIES} queries already; try again"))
        }
        (Ok(query), Some(answer)) => {
            let to = to.clone();
            let mut send =
                move |reply: Reply| to.blocking_send(Ok(Json { text: reply.encode() })).is_ok();
            tokio::task::spawn_blocking(move || answer.query(query, &mut send)).await.ok()?
        }
    };
    to.send(Err(Status::failed_precondition(outcome.err()?))).await.ok()
}

async fn capture(
    mut requests: Streaming<CaptureRequest>,
    chunks: Replies<Chunk>,
    from: SocketAddr,
    shared: Arc<Shared>,
) -> Option<()> {
    let (opening, is_over) = (requests.message().await.ok()??, Arc::<AtomicBool>::default());
    let tap =
        RemoteCapture { opening, from: from.ip().to_string(), is_over: is_over.clone(), chunks };
    let (tap, _place) = tap.admit()?;
    shared.lock().taps.push(tap);
    let _ended_or_broke = requests.message().await;
    is_over.store(true, Relaxed);
    Some(())
}
