//! `cargo xtask demo ozone`: a key's way through a real Ozone.

use anyhow::{Result, ensure};
use borehole_tests::{
    agent::Agent,
    servers::{
        minio::BUCKET,
        ozone::{self, Layout, Ozone},
    },
};

use crate::{root, test};

pub fn run(is_secure: bool) -> Result<()> {
    test::install_java()?;
    if is_secure {
        test::install_kerberos()?;
    }
    ozone::fetch()?;
    root::continue_with_release()?;

    eprintln!(
        "Starting SCM, three datanodes, the Ozone Manager and the S3 gateway; that takes a minute or two"
    );
    ozone::prepare()?;
    let dir = tempfile::tempdir()?;
    let layout = if is_secure { Layout::secure(3, 1, "") } else { Layout::plain(3, "") };
    let ozone = Ozone::start(dir.path(), layout)?;
    ozone.await_bucket()?;
    // The first requests load classes, whose reads would fill their traces.
    ozone.s3.boto3("marked_load.py", "run 2 1")?;
    let arguments = format!("watch {}", ozone.selector());
    eprintln!("$ borehole {arguments}");
    let mut watch = Agent::start(&arguments)?;
    watch.await_tracing(ozone.processes.len())?;
    if is_secure {
        // It takes some traffic to pick up the TLS connections that are older than the agent.
        ozone.s3.boto3("key_load.py", &format!("write,read {BUCKET} 1000 20 4"))?;
    }
    for request in ozone.s3.boto3("marked_load.py", "run 2 1")? {
        eprintln!("{} {}: {}", request.operation, request.key, request.status);
    }
    // A follower stores a block once it hears that the others have it.
    std::thread::sleep(std::time::Duration::from_secs(3));
    let (log, drawn) = (watch.stop()?, watch.0.stdout());
    let (background, mut requests): (Vec<_>, Vec<_>) =
        drawn.split_terminator("\n\n").partition(|tree| tree.starts_with("os."));
    requests.retain(|tree| !is_secure || tree.starts_with("s3.") && tree.contains("marked-00000"));
    ensure!(
        requests.iter().any(|tree| tree.starts_with("s3.PutObject") && tree.contains(".block")),
        "the upload's traces are not whole:\n{drawn}{log}"
    );
    // Each tree's first line ends with its time.
    requests.sort_by_key(|tree| {
        tree.lines().next()?.split_whitespace().rfind(|word| word.ends_with('Z'))
    });
    println!("\n{}\n", requests.join("\n\n"));
    eprint!("({} traces of background work are not shown)\n{log}", background.len());
    Ok(())
}
