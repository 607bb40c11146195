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
    wire::{self, CaptureRequest, Chunk, DecisionBatch, Json, Receipt},
};
use crate::control::{Answer, Request as Control};

/// Strangers can use up these, and no more.
const MAX_HANDSHAKES: usize = 256;
const MAX_TAPS: usize = 8;
const COMPLAINT_PERIOD: Duration = Duration::from_secs(60);

/// Answers a request to change the settings.
pub type Answerer = Arc<dyn Fn(Control) -> Answer + Send + Sync>;
type Answers<A> = mpsc::Sender<Result<A, Status>>;

/// A command on some node asks for this agent's spans.
pub struct RemoteCapture {
    pub opening: CaptureRequest,
    pub from: SocketAddr,
    pub is_over: Arc<AtomicBool>,
    chunks: Answers<Chunk>,
}

impl RemoteCapture {
    pub fn refuse(self, reason: String) {
        let _ = self.chunks.try_send(Err(Status::invalid_argument(reason)));
    }

    /// Gives a function that waits for room, and returns whether the command is still there.
    pub fn into_sender(self) -> impl Fn(Chunk) -> bool + Send {
        move |chunk| self.chunks.blocking_send(Ok(chunk)).is_ok()
    }
}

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
        _ => Status::unimplemented("").into_http(),
    })
}

/// Serves a call whose requests and answers are both streams.
async fn stream<Q, A, Work>(
    request: http::Request<Incoming>,
    work: impl Fn(Streaming<Q>, Answers<A>) -> Work + Send,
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
    to: Answers<Receipt>,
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
    to: Answers<Json>,
    from: SocketAddr,
    shared: Arc<Shared>,
) -> Option<()> {
    let request = serde_json::from_slice(&requests.message().await.ok()??.text);
    let answer = match (request, shared.answerer.clone()) {
        (Ok(request @ (Control::Set { .. } | Control::Reset { .. })), Some(answer)) => {
            log::info!("{} asks for a change of settings", from.ip());
            tokio::task::spawn_blocking(move || answer(request)).await.ok()?
        }
        (_, None) => Answer::Refused("only `borehole run` takes changes".into()),
        _ => Answer::Refused("the request is from another version of borehole".into()),
    };
    to.send(Ok(Json { text: serde_json::to_vec(&answer).ok()? })).await.ok()
}

async fn capture(
    mut requests: Streaming<CaptureRequest>,
    chunks: Answers<Chunk>,
    from: SocketAddr,
    shared: Arc<Shared>,
) -> Option<()> {
    static TAPS: Semaphore = Semaphore::const_new(MAX_TAPS);
    let (opening, is_over) = (requests.message().await.ok()??, Arc::<AtomicBool>::default());
    let tap = RemoteCapture { opening, from, is_over: is_over.clone(), chunks };
    let Ok(_place) = TAPS.try_acquire() else {
        tap.refuse(format!("{MAX_TAPS} commands capture from it already; end one"));
        return None;
    };
    shared.lock().taps.push(tap);
    let _ended_or_broke = requests.message().await;
    is_over.store(true, Relaxed);
    Some(())
}
