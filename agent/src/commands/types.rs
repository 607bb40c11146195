//! `borehole types`.

use std::io::Write;

use crate::{profile, trace_type::TraceType};

pub fn run() {
    let produced = profile::produced_types();
    for trace_type in TraceType::ALL {
        let remark = if produced.contains(*trace_type) { "" } else { " (not in this version)" };
        // A closed pipe is the reader's business.
        let _ = writeln!(
            std::io::stdout(),
            "{:<18} {}{remark}",
            trace_type.name(),
            trace_type.meaning()
        );
    }
}
