//! A small S3 server on tokio and hyper, on port 8333. As RustFS does, it writes with `tokio::fs`
//! and reads through a mapping on the blocking pool. Its files are named by hash.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    io,
};

use http_body_util::{BodyExt, Full};
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Bytes, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{fs, io::AsyncWriteExt, net::TcpListener, task};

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

fn main() -> io::Result<()> {
    tokio::runtime::Builder::new_multi_thread().enable_io().build()?.block_on(async {
        let listener = TcpListener::bind("127.0.0.1:8333").await?;
        loop {
            let socket = TokioIo::new(listener.accept().await?.0);
            task::spawn(http1::Builder::new().serve_connection(socket, service_fn(serve)));
        }
    })
}
