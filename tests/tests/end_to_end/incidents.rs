//! A quick subset of `cargo xtask bench incidents`, with short recordings.

use anyhow::Result;
use borehole_tests::bench::incidents::{self, Shape, Verdict};

fn assert_named(name: &str) -> Result<()> {
    let incident = incidents::all().into_iter().find(|it| it.name == name).unwrap();
    let cache = tempfile::tempdir()?;
    incident.record(cache.path(), 1, 10)?;
    for shape in Shape::ALL {
        let outcome = incident.score(cache.path(), shape)?;
        assert_eq!(outcome.verdict, Verdict::Right, "{shape:?}: {}", outcome.said);
    }
    Ok(())
}

#[test]
fn the_only_drive_is_named_when_it_is_slow() -> Result<()> {
    assert_named("only-drive-slow")
}

#[test]
fn a_drive_that_is_nearly_full_is_named() -> Result<()> {
    assert_named("drive-nearly-full")
}

#[test]
fn the_client_that_holds_the_admission_limit_is_named() -> Result<()> {
    assert_named("admission-limit")
}

#[test]
fn a_client_with_a_stale_secret_is_named() -> Result<()> {
    assert_named("stale-secret")
}
