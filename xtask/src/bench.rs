//! `cargo xtask bench`.

use anyhow::{Result, ensure};
use borehole_tests::{accuracy, tools};

use crate::{root, test};

pub fn accuracy(requests: usize) -> Result<()> {
    test::install_packages()?;
    for fetch in [tools::minio, tools::mc, tools::python] {
        fetch()?;
    }
    root::continue_with_release()?;
    let mut shortfalls = Vec::new();
    for (with_strace, witness) in [
        (false, "at full speed, judged by the keys in paths"),
        (true, "under strace, judged by its log"),
    ] {
        println!("== {} clients, {witness}", accuracy::CLIENTS);
        let score = accuracy::measure(requests, with_strace)?;
        println!("{score}");
        shortfalls.extend(score.shortfalls());
    }
    ensure!(shortfalls.is_empty(), "missed: {}", shortfalls.join("; "));
    Ok(())
}
