//! Serves `/metrics`, `/healthz` and `/readyz`. Anyone who reaches the port may ask, so what they
//! can make the capture thread do is bounded.

use std::{
    collections::VecDeque,
    convert::Infallible,
    io,
    net::SocketAddr,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use borehole_otlp::runtime::runtime;
use borehole_probe::capture::waker;
use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpListener,
    sync::{Mutex, oneshot, watch},
    task::JoinHandle,
    time::timeout,
};

use super::{
    Family,
    text::{Format, Page},
};

/// One more ends the oldest, so that idle ones cannot keep a probe out.
const MAX_CONNECTIONS: usize = 16;
const MAX_CONNECTION_AGE: Duration = Duration::from_secs(30);
const MAX_HEAD_LENGTH: usize = 16 << 10;
/// A page is given again for this long.
const FRESH: Duration = Duration::from_millis(200);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// The capture thread counts as stuck after this long.
const MAX_STEP_LENGTH: Duration = Duration::from_secs(30);

type Scrape = oneshot::Sender<Vec<Family>>;

pub struct MetricsServer {
    scrapes: mpsc::Receiver<Scrape>,
    asked: Option<Scrape>,
    pulse: watch::Sender<Pulse>,
}

#[derive(Clone, Copy)]
struct Pulse {
    at: Instant,
    is_ready: bool,
}

struct Site {
    scrapes: mpsc::SyncSender<Scrape>,
    pulse: watch::Receiver<Pulse>,
    /// For each format.
    pages: Mutex<[Option<(Instant, Bytes)>; 2]>,
}

impl MetricsServer {
    pub fn open(address: SocketAddr) -> io::Result<Self> {
        let runtime = runtime()?;
        let listener = runtime.block_on(TcpListener::bind(address))?;
        let (pulse, felt) = watch::channel(Pulse { at: Instant::now(), is_ready: false });
        let (asks, scrapes) = mpsc::sync_channel(1);
        let site = Site { scrapes: asks, pulse: felt, pages: Default::default() };
        std::thread::spawn(move || runtime.block_on(accept(listener, site.into())));
        Ok(Self { scrapes, asked: None, pulse })
    }

    pub fn is_asked(&mut self) -> bool {
        self.asked = self.asked.take().or_else(|| self.scrapes.try_recv().ok());
        self.asked.is_some()
    }

    /// Answers the scrape that `is_asked` has found, if any.
    pub fn answer(&mut self, families: impl FnOnce() -> Vec<Family>) {
        if let Some(scrape) = self.asked.take() {
            let _ = scrape.send(families());
        }
    }

    /// Says that the capture thread is alive.
    pub fn beat(&self, is_ready: bool) {
        self.pulse.send_replace(Pulse { at: Instant::now(), is_ready });
    }
}

async fn accept(listener: TcpListener, site: Arc<Site>) {
    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            // Most likely descriptors have run out.
            tokio::time::sleep(FRESH).await;
            continue;
        };
        open.retain(|connection| !connection.is_finished());
        if open.len() == MAX_CONNECTIONS {
            open.pop_front().iter().for_each(JoinHandle::abort);
        }
        let site = site.clone();
        let service = service_fn(move |request| {
            let site = site.clone();
            async move { Ok::<_, Infallible>(site.answer(request).await) }
        });
        let served = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .max_buf_size(MAX_HEAD_LENGTH)
            .serve_connection(TokioIo::new(socket), service);
        open.push_back(tokio::spawn(timeout(MAX_CONNECTION_AGE, served)));
        // Lets it be answered before a burst of others ends it.
        tokio::task::yield_now().await;
    }
}

fn response(status: StatusCode, kind: &'static str, body: Bytes) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::new(body));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

impl Site {
    async fn answer(&self, request: Request<Incoming>) -> Response<Full<Bytes>> {
        const STUCK: (StatusCode, &str) =
            (StatusCode::SERVICE_UNAVAILABLE, "the agent does not answer\n");
        let pulse = *self.pulse.borrow();
        let (status, words) = match request.uri().path() {
            _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
                (StatusCode::METHOD_NOT_ALLOWED, "use GET\n")
            }
            "/healthz" | "/readyz" if pulse.at.elapsed() > MAX_STEP_LENGTH => STUCK,
            "/readyz" if !pulse.is_ready => {
                (StatusCode::SERVICE_UNAVAILABLE, "the agent is starting or stopping\n")
            }
            "/healthz" | "/readyz" => (StatusCode::OK, "ok\n"),
            "/metrics" => {
                let accepted = request.headers().get(header::ACCEPT).map(HeaderValue::to_str);
                let format = match accepted {
                    Some(Ok(it)) if it.contains("openmetrics-text") => Format::OpenMetrics,
                    _ => Format::Prometheus,
                };
                match timeout(REQUEST_TIMEOUT, self.page(format)).await {
                    Ok(Some(page)) => return response(StatusCode::OK, format.content_type(), page),
                    _ => STUCK,
                }
            }
            _ => (StatusCode::NOT_FOUND, "there are /metrics, /healthz and /readyz\n"),
        };
        response(status, "text/plain", words.into())
    }

    async fn page(&self, format: Format) -> Option<Bytes> {
        let slot = &mut self.pages.lock().await[format as usize];
        if slot.as_ref().is_none_or(|(made, _)| made.elapsed() > FRESH) {
            let (mut scrape, families) = oneshot::channel();
            // One whose asker has gone can still be in the way.
            while let Err(mpsc::TrySendError::Full(back)) = self.scrapes.try_send(scrape) {
                scrape = back;
                tokio::time::sleep(FRESH).await;
            }
            waker::wake();
            let page = Page(&families.await.ok()?, format).to_string();
            *slot = Some((Instant::now(), page.into()));
        }
        slot.as_ref().map(|(_, page)| page.clone())
    }
}
