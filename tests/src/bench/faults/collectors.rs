//! Collectors that are away, or answer badly.

use std::{thread::sleep, time::Duration};

use anyhow::{Result, ensure};

use super::trial::{Account, Gap, Trial};
use crate::{backends::collector::Answer, servers::minio::Options};

pub fn down() -> Result<Account> {
    let mut trial =
        Trial::start_with(&Options { in_memory: true, ..Options::default() }, &[], 1.0)?;
    trial.load.clone().during(|| {
        sleep(Duration::from_secs(60));
        trial.listen()
    })?;
    trial.reckon(Gap::None)
}

pub fn answering(answer: Answer) -> Result<Account> {
    const PLENTY: usize = 10_000;
    let trial = Trial::start()?;
    let faulty = &trial.collectors[..2];
    trial.load.during(|| {
        faulty.iter().for_each(|collector| collector.log().script = [answer; PLENTY].into());
        sleep(Duration::from_secs(12));
        for collector in faulty {
            ensure!(
                std::mem::take(&mut collector.log().script).len() < PLENTY,
                "it was never asked"
            );
        }
        Ok(())
    })?;
    trial.reckon(Gap::None)
}
