//! A small S3 server on tokio and hyper, on port 8333. As RustFS does, it writes with `tokio::fs`
//! and reads through a mapping on the blocking pool. Its files are named by hash.
//! With `public.crt` and `private.key` in its directory, it serves TLS through rustls.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    io,
    sync::Arc,
};

use http_body_util::{BodyExt, Full};
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Bytes, Incoming},
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{
    fs,
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    task,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

fn read_mapped(path: String) -> io::Result<Vec<u8>> {
    // SAFETY: the tests never change an object while they read it.
    Ok(unsafe { memmap2::Mmap::map(&std::fs::File::open(path)?) }?.to_vec())
}

async fn write(path: String, body: Bytes) -> io::Result<()> {
    let mut file = fs::File::create(path).await?;
    file.write_all(&body).await?;
    file.sync_data().await
}

async fn serve(request: Request<Incoming>) -> io::Result<Response<Full<Bytes>>> {
    let mut hasher = DefaultHasher::new();
    request.uri().path().hash(&mut hasher);
    let (path, method) = (format!("{:x}.object", hasher.finish()), request.method().clone());
    let body = request.into_body().collect().await.map_err(io::Error::other)?.to_bytes();
    let answer = match method {
        // In a task of its own, so that the file calls are two spawns away from the request.
        Method::PUT => task::spawn(write(path, body)).await?.map(|()| Vec::new()),
        Method::DELETE => fs::remove_file(path).await.map(|()| Vec::new()),
        _ => task::spawn_blocking(|| read_mapped(path)).await?,
    };
    let status = if answer.is_ok() { StatusCode::OK } else { StatusCode::NOT_FOUND };
    let body = Full::from(answer.unwrap_or_default());
    Response::builder().status(status).body(body).map_err(io::Error::other)
}

#[allow(deprecated, reason = "it has to work with whichever crypto provider it is built with")]
fn acceptor() -> Option<TlsAcceptor> {
    let chain = vec![CertificateDer::from_pem_file("public.crt").ok()?];
    let key = PrivateKeyDer::from_pem_file("private.key").ok()?;
    let mut config =
        ServerConfig::builder().with_no_client_auth().with_single_cert(chain, key).ok()?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Some(Arc::new(config).into())
}

async fn serve_tls(acceptor: TlsAcceptor, socket: TcpStream) -> io::Result<()> {
    let session = acceptor.accept(socket).await?;
    let is_http2 = session.get_ref().1.alpn_protocol() == Some(b"h2");
    let (session, service) = (TokioIo::new(session), service_fn(serve));
    let served = match is_http2 {
        true => http2::Builder::new(TokioExecutor::new()).serve_connection(session, service).await,
        false => http1::Builder::new().serve_connection(session, service).await,
    };
    served.map_err(io::Error::other)
}

fn main() -> io::Result<()> {
    tokio::runtime::Builder::new_multi_thread().enable_io().build()?.block_on(async {
        let listener = TcpListener::bind("127.0.0.1:8333").await?;
        let acceptor = acceptor();
        loop {
            let socket = listener.accept().await?.0;
            if let Some(acceptor) = &acceptor {
                task::spawn(serve_tls(acceptor.clone(), socket));
            } else {
                let socket = TokioIo::new(socket);
                task::spawn(http1::Builder::new().serve_connection(socket, service_fn(serve)));
            }
        }
    })
}
