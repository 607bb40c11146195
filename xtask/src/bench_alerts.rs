//! `cargo xtask bench alerts`.

use std::{
    collections::BTreeSet,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use borehole_tests::{
    bench::alerts::{Delays, Fault, Site},
    tools,
};

use crate::bench;

const MAX_DELAY: Duration = Duration::from_secs(30);
/// Each fault comes after at least this much health, and lasts this long after its alert.
const PAUSE: Duration = Duration::from_secs(20);

pub fn run(minutes: u64) -> Result<()> {
    tools::prometheus()?;
    bench::prepare()?;
    let (site, start, mut raised) = (Site::start()?, Instant::now(), BTreeSet::new());
    while start.elapsed() < Duration::from_secs(60 * minutes) {
        sleep(Duration::from_secs(2));
        raised.extend(site.alerts()?);
    }
    let requests = site.prometheus.sum("borehole_request_duration_seconds_count")?.unwrap_or(0.0);
    println!(
        "{minutes} minutes of healthy load, with {requests} requests, raised {} alerts",
        raised.len()
    );
    ensure!(raised.is_empty() && site.webhook_messages() == 0, "{raised:#?}\n{}", site.log());
    let mut late = Vec::new();
    for fault in Fault::ALL {
        sleep(PAUSE);
        let Delays { labels, to_fire, to_resolve } = site.page(fault, || {
            sleep(PAUSE);
            Ok(())
        })?;
        println!(
            "{fault:?}: fired after {to_fire:.1?}, and resolved {to_resolve:.1?} after the repair: {labels}"
        );
        late.extend((to_fire > MAX_DELAY).then_some(fault));
    }
    ensure!(late.is_empty(), "missed: the alerts of {late:?} took over {MAX_DELAY:?}");
    Ok(())
}
