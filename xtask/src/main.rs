//! Borehole's development commands. Each does its own set-up.

mod bench;
mod bench_agent;
mod bench_alerts;
mod bench_cluster;
mod bench_faults;
mod bench_history;
mod bench_incidents;
mod bench_overhead;
mod bench_production;
mod cargo;
mod demo;
mod demo_cluster;
mod demo_ozone;
mod demo_ui;
mod dist;
mod ebpf;
mod fuzz;
mod packages;
mod root;
mod test;
mod tidy;
mod toolchain;
mod vm;

use clap::{Parser, Subcommand, ValueEnum};

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Borehole's development commands")]
enum Task {
    /// Start a real server, send it traffic, and print the traces
    Demo {
        #[arg(value_enum, default_value_t = Server::Minio)]
        server: Server,
        /// Also send MinIO's to a Jaeger, and keep that running until Ctrl-C
        #[arg(long)]
        jaeger: bool,
        /// Give Ozone Kerberos and TLS
        #[arg(long)]
        secure: bool,
        /// Serve `borehole ui` over four MinIO nodes, one with a slow drive, until Ctrl-C
        #[arg(long, conflicts_with_all = ["jaeger", "server"])]
        ui: bool,
    },
    /// Run the tests, or those whose name contains FILTER
    Test {
        filter: Option<String>,
        /// Also the long suite: faults of a busy server, Ozone on six nodes, secure and in its other modes, and older releases
        #[arg(long)]
        long: bool,
    },
    /// Check the crates' dependencies and imports against the architecture
    Tidy,
    /// Rebuild the committed kernel program
    Ebpf {
        /// Only check that a fresh build equals the committed one
        #[arg(long)]
        check: bool,
    },
    /// Build the static programs, packages, images and chart into target/dist
    Dist {
        #[arg(value_parser = dist::ARCHITECTURES, default_values = dist::ARCHITECTURES)]
        architectures: Vec<String>,
    },
    /// Try what `dist` built: on other kernels, as packages under systemd, and as an image in Kubernetes
    Vm {
        #[arg(value_parser = vm::CASES, default_values = vm::CASES)]
        cases: Vec<String>,
    },
    /// Search for input that makes a parser panic, hang or take too much memory
    Fuzz {
        #[arg(value_parser = fuzz::PARSERS, default_values = fuzz::PARSERS)]
        parsers: Vec<String>,
        /// For each parser
        #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
        seconds: u32,
    },
    /// Run a benchmark
    #[command(subcommand)]
    Bench(Bench),
}

#[derive(Clone, ValueEnum)]
enum Server {
    /// With four drives
    Minio,
    /// With three datanodes
    Ozone,
    /// MinIO on four nodes, one with a slow drive
    Cluster,
}

#[derive(Subcommand)]
enum Bench {
    /// Compare the spans with the client's log, strace and the servers' own records
    Accuracy {
        #[arg(value_enum, default_value_t = bench::Servers::All)]
        servers: bench::Servers,
        #[arg(long, default_value_t = 5000)]
        requests: usize,
    },
    /// Measure how whole traces across nodes are, and what joining them costs
    Cluster {
        #[arg(value_enum, default_value_t = bench_cluster::Part::All)]
        part: bench_cluster::Part,
        #[arg(long, default_value_t = 500)]
        objects: usize,
    },
    /// Compare the CPU that a request takes under Borehole, under other tracers and under none
    Overhead {
        /// Such as get-4k, put-10m-tls, get-4k-compared, cluster, ozone, latency or agent [default: all]
        parts: Vec<String>,
        #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u8).range(2..))]
        rounds: u8,
        /// The length of each trial, in the parts that compare tracers in turn
        #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..))]
        seconds: u64,
    },
    /// Break the collector, the agent and the server under load, and account for every span
    Faults {
        #[arg(value_parser = bench_faults::names(), default_values = bench_faults::names())]
        faults: Vec<String>,
    },
    /// Re-enact incidents on real servers, and score the first findings of `analyze`
    Incidents(bench_incidents::Arguments),
    /// Time the alerts for three faults of a cluster, and count those of a healthy one
    Alerts {
        /// How long the healthy load lasts
        #[arg(long, default_value_t = 30)]
        minutes: u64,
    },
    /// Compare a history with its clients' log, and time `show` and `analyze` on a large one
    History {
        #[arg(long, default_value_t = 100_000)]
        requests: usize,
        /// The size of the large one
        #[arg(long, default_value_t = 20_000_000)]
        rows: u64,
    },
    /// Attach and detach over and over under TLS load, and check every answer
    Cycles {
        /// For each of the two MinIO releases
        #[arg(long, default_value_t = 100)]
        count: usize,
    },
    /// Keep a server busy through many slots of the deep tier, and check every sampled trace
    Slots {
        #[arg(long, default_value_t = 10_000)]
        count: u64,
        /// Use four joined nodes
        #[arg(long)]
        cluster: bool,
    },
    /// Time `analyze` on a large recording, and on one a tenth of its size
    Analyze {
        #[arg(long, default_value_t = 5_000_000)]
        spans: usize,
    },
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Demo { server: Server::Minio | Server::Cluster, secure: true, .. } => {
            anyhow::bail!("--secure is for Ozone's demo; run `cargo xtask demo ozone --secure`")
        }
        Task::Demo { ui: true, .. } => demo_ui::run(),
        Task::Demo { server: Server::Minio, jaeger, .. } => demo::run(jaeger),
        Task::Demo { server: Server::Ozone, jaeger: false, secure, .. } => demo_ozone::run(secure),
        Task::Demo { server: Server::Cluster, jaeger: false, .. } => demo_cluster::run(),
        Task::Demo { .. } => anyhow::bail!("--jaeger is for MinIO's demo; leave it out"),
        Task::Test { filter, long } => test::run(filter, long),
        Task::Tidy => tidy::run(),
        Task::Ebpf { check: false } => ebpf::rebuild(),
        Task::Ebpf { check: true } => ebpf::check_build(),
        Task::Dist { architectures } => dist::run_for(&architectures),
        Task::Vm { cases } => vm::run_cases(&cases),
        Task::Fuzz { parsers, seconds } => fuzz::run(&parsers, seconds),
        Task::Bench(Bench::Accuracy { servers, requests }) => bench::accuracy(servers, requests),
        Task::Bench(Bench::Cluster { part, objects }) => bench_cluster::run(part, objects),
        Task::Bench(Bench::Overhead { parts, rounds, seconds }) => {
            bench_overhead::run(&parts, rounds, seconds)
        }
        Task::Bench(Bench::Faults { faults }) => bench_faults::run(&faults),
        Task::Bench(Bench::Incidents(arguments)) => bench_incidents::run(arguments),
        Task::Bench(Bench::Alerts { minutes }) => bench_alerts::run(minutes),
        Task::Bench(Bench::History { requests, rows }) => bench_history::run(requests, rows),
        Task::Bench(Bench::Cycles { count }) => bench::cycles(count),
        Task::Bench(Bench::Slots { count, cluster }) => bench::slots(count, cluster),
        Task::Bench(Bench::Analyze { spans }) => bench::analyze(spans),
    }
}
