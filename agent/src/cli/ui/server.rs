//! Serves the pages to those who have the token.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use borehole_analysis::present::markup::STYLE;
use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header, uri::Authority};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{net::TcpListener, sync::Semaphore};

use super::{data::Data, pages};

const MAX_CONNECTIONS: usize = 64;
const MAX_HEAD_LENGTH: usize = 32 << 10;
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// Even markup that got through could load and run nothing, and the token goes to no other site.
const HEADERS: [(header::HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    ),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CACHE_CONTROL, "no-store"),
];
const TEXT: &str = "text/plain; charset=utf-8";

struct Site {
    token: String,
    /// One page is drawn at a time, which bounds the memory.
    data: Mutex<Data>,
}

pub async fn serve(listener: TcpListener, token: String, data: Data) {
    let (site, places) =
        (Arc::new(Site { token, data: data.into() }), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            // Most likely descriptors have run out.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let site = site.clone();
        let service = service_fn(move |request| answer(site.clone(), request));
        let served = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_buf_size(MAX_HEAD_LENGTH)
            .serve_connection(TokioIo::new(socket), service);
        tokio::spawn(async { (served.await, drop(place)) });
    }
}

/// Another site can point its own name at the loopback address. A tunnel can change the port.
fn is_for_loopback(request: &Request<Incoming>) -> bool {
    let host =
        request.headers().get(header::HOST).and_then(|it| Authority::try_from(it.as_bytes()).ok());
    host.is_some_and(|it| {
        ["localhost", "127.0.0.1", "[::1]"].iter().any(|own| it.host().eq_ignore_ascii_case(own))
    })
}

async fn answer(
    site: Arc<Site>,
    request: Request<Incoming>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let path = request.uri().path().trim_start_matches('/');
    let (token, view) =
        path.split_once('/').map_or((path, None), |(token, view)| (token, Some(view)));
    let has_token = verify_slices_are_equal(token.as_bytes(), site.token.as_bytes()).is_ok();
    let (status, kind, body) = match view {
        _ if !is_for_loopback(&request) => {
            (StatusCode::FORBIDDEN, TEXT, "Open this page as localhost or 127.0.0.1.\n".into())
        }
        _ if !has_token => (
            StatusCode::FORBIDDEN,
            TEXT,
            "Open the whole address that `borehole ui` has printed.\n".into(),
        ),
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
            (StatusCode::METHOD_NOT_ALLOWED, TEXT, "Use GET.\n".into())
        }
        None => (StatusCode::TEMPORARY_REDIRECT, TEXT, String::new()),
        Some("style.css") => (StatusCode::OK, "text/css", [STYLE, include_str!("ui.css")].concat()),
        Some("heat-map.js") => {
            (StatusCode::OK, "text/javascript", include_str!("heat-map.js").into())
        }
        Some(view) => {
            let (view, query, site) = (
                view.to_owned(),
                request.uri().query().unwrap_or_default().to_owned(),
                site.clone(),
            );
            let draw = move || {
                pages::render(
                    &mut site.data.lock().unwrap_or_else(PoisonError::into_inner),
                    &view,
                    &query,
                )
            };
            let failed = |_| {
                (
                    StatusCode::INTERNAL_SERVER_ERROR,
                    "This view cannot be drawn; see the log of `borehole ui`.".into(),
                )
            };
            let (status, page) = tokio::task::spawn_blocking(draw).await.unwrap_or_else(failed);
            (status, "text/html; charset=utf-8", page)
        }
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    let headers = HEADERS.into_iter().chain([(header::CONTENT_TYPE, kind)]);
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    if status == StatusCode::TEMPORARY_REDIRECT {
        response
            .headers_mut()
            .extend(format!("/{token}/").parse().map(|it| (header::LOCATION, it)));
    }
    Ok(response)
}
