//! `ui`: a local web page over the history, a cluster's histories, or recordings.
//! The server draws each view, so every view has a URL. One small script handles the drag on the heat map.

mod address;
mod data;
mod pages;
mod server;

use std::{net::Ipv4Addr, sync::atomic::Ordering::Relaxed, time::Duration};

use anyhow::{Context, Result};
use borehole_otlp::runtime::runtime;
use data::Data;
use tokio::net::TcpListener;

use super::{
    analyze::{InputFlags, print},
    window::WindowFlags,
};
use crate::{config::random_secret, signals};

#[derive(clap::Args)]
#[group(id = "ui")]
pub struct Arguments {
    /// Listen on this port of the loopback address [default: any free one]
    #[arg(long, value_name = "PORT")]
    port: Option<u16>,
    #[command(flatten)]
    window: WindowFlags,
    #[command(flatten)]
    input: InputFlags,
}

pub fn run(Arguments { port, window, input }: Arguments) -> Result<()> {
    let (data, runtime) = (Data::open(input, window)?, runtime()?);
    let stop = signals::stop_or_hangup()?;
    let port = port.unwrap_or(0);
    let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, port)));
    let listener = listener
        .with_context(|| format!("cannot listen on port {port}; give --port a free one"))?;
    let (address, token) = (listener.local_addr()?, const_hex::encode(&random_secret()[..16]));
    print(&format!("http://{address}/{token}/\n"))?;
    let port = address.port();
    log::info!(
        "open that address in a browser, and press Ctrl-C to stop; from another machine, run `ssh -L {port}:localhost:{port} HOST` first"
    );
    runtime.spawn(server::serve(listener, token, data));
    while !stop.load(Relaxed) {
        std::thread::sleep(Duration::from_millis(100));
    }
    runtime.shutdown_background();
    Ok(())
}
