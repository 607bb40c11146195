//! The oldest and the newest release of Go that the manual claims.

use anyhow::Result;
use borehole_tests::go_server::{NEWEST_GO, OLDEST_GO};

use crate::go_checks::is_traced_whole;

#[test]
fn the_oldest_go_gives_whole_traces_over_tls_and_http2() -> Result<()> {
    is_traced_whole(OLDEST_GO)
}

#[test]
fn the_newest_go_gives_whole_traces_over_tls_and_http2() -> Result<()> {
    is_traced_whole(NEWEST_GO)
}
