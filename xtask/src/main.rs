//! Borehole's development commands. Each does its own set-up.

mod bench;
mod cargo;
mod demo;
mod ebpf;
mod root;
mod test;

use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Borehole's development commands")]
enum Task {
    /// Start a MinIO with four drives, send it traffic, and print the traces
    Demo {
        /// Also send them to a Jaeger, and keep that running until Ctrl-C
        #[arg(long)]
        jaeger: bool,
    },
    /// Run every test, or those whose name contains FILTER
    Test { filter: Option<String> },
    /// Rebuild the committed kernel program
    Ebpf {
        /// Only check that a fresh build equals the committed one
        #[arg(long)]
        check: bool,
    },
    /// Run a benchmark
    #[command(subcommand)]
    Bench(Bench),
}

#[derive(Subcommand)]
enum Bench {
    /// Compare the spans with the client's log, strace and MinIO's own trace
    Accuracy {
        #[arg(long, default_value_t = 5000)]
        requests: usize,
    },
    /// Attach and detach over and over under TLS load, and check every answer
    Cycles {
        /// For each of the two MinIO releases
        #[arg(long, default_value_t = 100)]
        count: usize,
    },
    /// Time `analyze` on a large recording, and on one a tenth of its size
    Analyze {
        #[arg(long, default_value_t = 5_000_000)]
        spans: usize,
    },
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Demo { jaeger } => demo::run(jaeger),
        Task::Test { filter } => test::run(filter),
        Task::Ebpf { check: false } => ebpf::rebuild(),
        Task::Ebpf { check: true } => ebpf::check_build(),
        Task::Bench(Bench::Accuracy { requests }) => bench::accuracy(requests),
        Task::Bench(Bench::Cycles { count }) => bench::cycles(count),
        Task::Bench(Bench::Analyze { spans }) => bench::analyze(spans),
    }
}
