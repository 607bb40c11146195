//! `borehole types`.

use std::io::Write;

use borehole_model::trace_type::TraceType;

pub fn run() {
    for trace_type in TraceType::ALL {
        // A closed pipe is the reader's business.
        let _ = writeln!(std::io::stdout(), "{:<18} {}", trace_type.name(), trace_type.meaning());
    }
}
