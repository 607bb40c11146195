//! `cargo xtask demo --ui`: the web page over four MinIO nodes, one of which gets a slow drive.

use std::{
    io,
    net::{Shutdown, TcpListener, TcpStream},
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{sleep, spawn},
    time::Duration,
};

use anyhow::Result;
use borehole_tests::{
    bench::alerts::{Fault, SICK_NODE, Site},
    process::{Running, wait_for},
    servers::minio_cluster::{self, NODES},
    tools,
};

use crate::{root, test};

const HEALTHY_TIME: Duration = Duration::from_secs(30);

pub fn run() -> Result<()> {
    test::install_missing(&[
        ("busybox", "busybox-static"),
        ("ip", "iproute2"),
        ("mkfs.xfs", "xfsprogs"),
        ("prometheus-alertmanager", "prometheus-alertmanager"),
    ])?;
    test::install_python()?;
    minio_cluster::fetch().and(tools::prometheus())?;
    root::continue_with_release()?;
    let stop = Arc::<AtomicBool>::default();
    for signal in [signal_hook::consts::SIGINT, signal_hook::consts::SIGTERM] {
        signal_hook::flag::register(signal, stop.clone())?;
    }
    // These two stay in the machine's network, which this thread is about to leave.
    let outside = TcpListener::bind("127.0.0.1:0")?;
    let (open, wanted) = std::sync::mpsc::channel::<String>();
    spawn(move || wanted.recv().map(|url| Command::new("xdg-open").arg(url).output()));
    let address = outside.local_addr()?;

    eprintln!("Starting MinIO and an agent on {}, each in a network namespace", NODES.join(", "));
    let site = Site::start()?;
    eprintln!(
        "Sending {HEALTHY_TIME:?} of healthy load. The drive of {} then becomes slow.",
        NODES[SICK_NODE]
    );
    sleep(HEALTHY_TIME);
    site.set(Fault::SlowDrive, true)?;
    wait_for("the alert", || Ok((stop.load(Relaxed) || !site.alerts()?.is_empty()).then_some(())))?;
    eprintln!("{}\n$ borehole ui --cluster --peer …", site.log());
    let mut ui = Running::start(
        &mut site.cluster.network.command(&format!("ui --cluster --port {}", address.port()))?,
    )?;
    ui.wait_until("it was listening", |ui| ui.stdout().ends_with('\n'))?;
    spawn(move || {
        outside
            .incoming()
            .flatten()
            .try_for_each(|browser| carry(browser, TcpStream::connect(address)?))
    });
    println!("Open {} and press Ctrl-C to stop.", ui.stdout().trim());
    let _ = open.send(ui.stdout().trim().into());
    while !stop.load(Relaxed) {
        sleep(Duration::from_millis(200));
    }
    site.set(Fault::SlowDrive, false)
}

fn carry(one: TcpStream, other: TcpStream) -> io::Result<()> {
    for (mut from, mut to) in [(one.try_clone()?, other.try_clone()?), (other, one)] {
        spawn(move || io::copy(&mut from, &mut to).and(to.shutdown(Shutdown::Write)));
    }
    Ok(())
}
