//! `cargo xtask demo`: the main job, from nothing.

use anyhow::{Result, ensure};
use borehole_tests::{agent::Agent, backends::jaeger::Jaeger, servers::minio::Minio, tools};

use crate::root;

const TRAFFIC: [&str; 4] = [
    "ls local/photos",
    "cp cat.jpg local/photos/cat.jpg",
    "cp local/photos/cat.jpg copy.jpg",
    "rm local/photos/cat.jpg",
];

pub fn run(with_jaeger: bool) -> Result<()> {
    tools::minio()?;
    tools::mc()?;
    if with_jaeger {
        tools::jaeger()?;
        tools::jaeger_interface()?;
    }
    root::continue_with_release()?;

    let minio = Minio::start()?;
    let pid = minio.pid();
    eprintln!(
        "MinIO (pid {pid}) serves {} from 4 drives in {}",
        minio.url(),
        minio.drives.display()
    );
    let jaeger = with_jaeger.then(|| Jaeger::start(None)).transpose()?;
    let proxy = jaeger
        .as_ref()
        .map(|jaeger| Agent::start(&format!("proxy --pid {pid} --endpoint {}", jaeger.http_url)))
        .transpose()?;
    eprintln!("$ borehole watch --pid {pid}");
    let mut watch = Agent::start(&format!("watch --pid {pid}"))?;
    minio.local_file("cat.jpg", 1 << 20)?;
    for arguments in TRAFFIC {
        eprintln!("$ mc {arguments}");
        minio.mc(arguments)?;
    }
    watch.0.wait_until("it drew the last request", |watch| {
        watch.stdout().contains("s3.DeleteObject")
    })?;
    let log = watch.stop()?;
    let drawn = watch.0.stdout();
    let (requests, background): (Vec<_>, Vec<_>) =
        drawn.split_terminator("\n\n").partition(|tree| tree.starts_with("s3."));
    ensure!(
        requests.iter().any(|tree| tree.contains("os.fdatasync")),
        "the upload's trace is not whole:\n{drawn}{log}"
    );
    println!("\n{}\n", requests.join("\n\n"));
    eprint!("({} traces of background work are not shown)\n{log}", background.len());

    if let Some((mut jaeger, mut proxy)) = jaeger.zip(proxy) {
        jaeger.await_request("s3.PutObject", "cat.jpg")?;
        match jaeger.interface()? {
            Some(url) => println!("Jaeger: {url}/search?service=minio&operation=s3.PutObject"),
            None => {
                println!("Jaeger: {}/api/traces?service=minio", jaeger.query_url);
                eprintln!("This Jaeger has no web interface. Install micromamba to get one.");
            }
        }
        eprintln!("Anyone may use {}/photos, and is traced. Ctrl-C ends the demo.", minio.url());
        let stop = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(false));
        for signal in signal_hook::consts::TERM_SIGNALS {
            signal_hook::flag::register(*signal, stop.clone())?;
        }
        while !stop.load(std::sync::atomic::Ordering::Relaxed) {
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        // A Ctrl-C has reached it too.
        let _ = proxy.stop();
    }
    Ok(())
}
