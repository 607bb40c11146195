//! The oldest and the newest release of Go that the manual claims.

use anyhow::Result;
use borehole_tests::{
    agent::capture,
    servers::go_server::{self, GoServer, NEWEST_GO, OLDEST_GO},
};

use crate::go_checks::{assert_whole, is_traced_whole};

#[test]
fn the_oldest_go_gives_whole_traces_over_tls_and_http2() -> Result<()> {
    is_traced_whole(OLDEST_GO)
}

#[test]
fn the_newest_go_gives_whole_traces_over_tls_and_http2() -> Result<()> {
    is_traced_whole(NEWEST_GO)
}

#[test]
fn an_http2_client_that_leaves_as_soon_as_it_has_its_answer_has_not_failed() -> Result<()> {
    let (server, mut log) = (GoServer::start(&[], &go_server::build(NEWEST_GO)?)?, Vec::new());
    let spans = capture(server.process.pid(), &go_server::profile_flag(), || {
        (0..100).try_for_each(|key| server.upload("2", &key.to_string()).map(|it| log.extend(it)))
    })?;
    assert_whole(&spans, &log);
    Ok(())
}
