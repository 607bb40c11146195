//! Runs several scenarios on servers that take long to start.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::Instant,
};

use anyhow::{Result, anyhow, ensure};

pub type Scenario<T> = (&'static str, fn(&mut T) -> Result<()>);

/// One that fails does not hide the others. The error names each that has failed.
pub fn run_all<T>(servers: &mut T, scenarios: &[Scenario<T>]) -> Result<()> {
    let mut failed = Vec::new();
    for (name, scenario) in scenarios {
        let (start, outcome) =
            (Instant::now(), catch_unwind(AssertUnwindSafe(|| scenario(servers))));
        let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("it panicked")));
        println!("{name}: {outcome:?} after {} s", start.elapsed().as_secs());
        failed.extend(outcome.err().map(|_| *name));
    }
    ensure!(failed.is_empty(), "these scenarios failed: {}", failed.join(", "));
    Ok(())
}
