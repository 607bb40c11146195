//! `cargo xtask bench faults`.

use anyhow::{Result, ensure};
use borehole_tests::{bench::faults, process::isolate_network, tools};

use crate::{root, test};

pub fn names() -> [&'static str; faults::ALL.len()] {
    faults::ALL.map(|(name, _)| name)
}

pub fn run(chosen: &[String]) -> Result<()> {
    test::install_missing(&[("busybox", "busybox-static"), ("curl", "curl")])?;
    test::install_python()?;
    tools::minio().and(tools::mc()).and(tools::python())?;
    root::continue_with_release()?;
    isolate_network()?;
    println!(
        "| fault | requests | S3 spans delivered | lost | all spans delivered | lost | memory | other counters |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    let mut failed = Vec::new();
    for (name, inject) in faults::ALL.iter().filter(|(name, _)| chosen.iter().any(|it| it == name))
    {
        match inject() {
            Ok(it) => println!(
                "| {name} | {} | {} | {} | {} | {} | {} MiB | {}|",
                it.answered,
                it.delivered,
                it.lost,
                it.all_delivered,
                it.all_lost,
                it.most_memory >> 20,
                it.other_losses
            ),
            Err(error) => {
                println!("| {name} | failed: {error:#} |");
                failed.push(name);
            }
        }
    }
    ensure!(failed.is_empty(), "failed: {failed:?}");
    Ok(())
}
