//! The command line.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use borehole_engine::{sample::CpuBudget, tier::SlotPeriod};
use borehole_model::{
    text,
    trace_type::{TraceType, TypeSet},
};
use borehole_probe::capture::DriveChoice;
use clap::{Args, Parser, Subcommand};

use super::{
    analyze, requests, run,
    scope_flags::{AgentFlags, PeerFlags, SelectorFlags},
    show, top, ui,
};
use crate::{
    config::{Entry, Key, Scope, join_pairs},
    control,
    daemon::{agent::Options, deep_tier, trace::Plan},
    peer,
};

/// Traces unmodified storage servers from the S3 request to the drive
#[derive(Parser)]
#[command(name = "borehole", version, after_help = "Start with: sudo borehole watch")]
pub struct CommandLine {
    #[command(subcommand)]
    pub command: Command,
    /// Also use this server profile, before the built-in ones (repeatable)
    #[arg(long = "profile", global = true, value_name = "FILE", help_heading = "Profiles")]
    pub profiles: Vec<PathBuf>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run as a long-lived agent: keep a history, raise alerts, export to the targets, and take live changes
    Run(Box<run::Arguments>),
    /// Show the requests, calls and block I/O in flight, oldest first, with rates and latencies
    Top(top::Arguments),
    /// Save the running agent's flight recorder as a recording, and print its path
    Dump {
        #[command(flatten)]
        agent: RunningAgent,
        /// Copy the recording to this file, or to standard output with -
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        /// Replace that file if it exists
        #[arg(long, requires = "output")]
        force: bool,
    },
    /// Print traces as trees as they finish; needs no collector
    Watch {
        #[command(flatten)]
        limit: Limit,
        #[command(flatten)]
        agents: AgentFlags,
        #[command(flatten)]
        capture: Capture,
    },
    /// Stream traces to a collector until Ctrl-C or --duration
    Proxy {
        #[command(flatten)]
        limit: Limit,
        #[command(flatten)]
        cluster: WholeCluster,
        #[command(flatten)]
        capture: Capture,
        #[command(flatten)]
        export: Export,
    },
    /// Capture traces to a compressed file until Ctrl-C or --duration
    Record {
        #[command(flatten)]
        limit: Limit,
        #[command(flatten)]
        recording: Recording,
        #[command(flatten)]
        cluster: WholeCluster,
        #[command(flatten)]
        capture: Capture,
    },
    /// Name what made requests slow, in the history or in recordings; recordings need no root
    Analyze(analyze::Arguments),
    /// Show one request from the history: its row, its trace and the findings of its time
    Show(show::Arguments),
    /// List the requests in the history
    Requests(requests::Arguments),
    /// Serve a local web page over the history, or over recordings
    Ui(ui::Arguments),
    /// Send recordings to a collector
    Replay {
        /// Recordings, or OTLP/JSON files of other producers
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// Send only spans of these types, such as s3,storage [default: all]
        #[arg(long = "type", value_name = "TYPES")]
        types: Vec<TypeSet>,
        /// Move all times so that the last span ends now
        #[arg(long)]
        shift_to_now: bool,
        #[command(flatten)]
        export: Export,
    },
    /// Read and change the running agent's settings
    Config {
        #[command(flatten)]
        agent: RunningAgent,
        #[command(subcommand)]
        action: ConfigAction,
    },
    /// Show the running agent's findings, servers, targets, history and losses
    Status {
        #[command(flatten)]
        agents: AgentFlags,
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        peers: PeerFlags,
    },
    /// List the types of span
    Types,
    /// Print the completions for a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Write the manual pages into a directory
    #[command(hide = true)]
    ManualPages { dir: PathBuf },
    /// Read the free space of file systems for the agent that has started this process
    #[command(hide = true, name = borehole_probe::resources::statfs::COMMAND)]
    StatfsHelper,
    /// Check whether this host and its servers can be traced, and say how to fix what cannot
    Doctor {
        #[command(flatten)]
        agent: RunningAgent,
        #[command(flatten)]
        selectors: SelectorFlags,
        #[command(flatten)]
        export: Export,
    },
}

#[derive(Args)]
pub struct RunningAgent {
    /// The agent's control socket
    #[arg(long, global = true, value_name = "PATH", default_value = control::DEFAULT_PATH)]
    pub control: PathBuf,
}

#[derive(Subcommand)]
pub enum ConfigAction {
    /// Show each value and where it came from
    Get {
        /// target, target:NAME or agent [default: all]
        scope: Option<Scope>,
        keys: Vec<Key>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Change settings now; the change survives a restart
    Set {
        /// target, target:NAME or agent
        scope: String,
        /// Such as enable=on endpoint=http://localhost:4318 type=s3 sample_rate=0.1
        #[arg(required = true, value_name = "KEY=VALUE")]
        pairs: Vec<String>,
        /// Undo the change after this long, such as 15m
        #[arg(long = "for", value_name = "TIME", value_parser = text::duration)]
        lasting: Option<Duration>,
        #[command(flatten)]
        reach: ConfigReach,
    },
    /// Undo live changes
    Reset {
        /// target, target:NAME or agent [default: all]
        scope: Option<Scope>,
        keys: Vec<Key>,
        #[command(flatten)]
        reach: ConfigReach,
    },
}

#[derive(Args)]
pub struct ConfigReach {
    /// Change this node's agent and all its peers, or the agents that --peer names
    #[arg(long)]
    pub cluster: bool,
    #[command(flatten)]
    pub peers: PeerFlags,
}

#[derive(Args)]
pub struct WholeCluster {
    /// Capture through this node's agent and all its peers, or the agents that --peer names
    #[arg(long)]
    pub cluster: bool,
    /// The control socket of this node's agent [default: /run/borehole/control.sock]
    #[arg(long, value_name = "PATH", requires = "cluster")]
    control: Option<PathBuf>,
}

impl WholeCluster {
    pub fn control(&self) -> PathBuf {
        self.control.clone().unwrap_or_else(|| control::DEFAULT_PATH.into())
    }
}

#[derive(Args)]
pub struct Limit {
    /// Stop after this long, such as 30s or 5m
    #[arg(long, value_parser = text::duration)]
    pub duration: Option<Duration>,
}

impl Limit {
    pub fn plan<'a>(&self) -> Plan<'a> {
        Plan { duration: self.duration, ..Plan::default() }
    }
}

#[derive(Args)]
pub struct Recording {
    /// Write to this file, or to standard output with - [default: borehole-HOST-TIME.jsonl.gz]
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Replace the file if it exists
    #[arg(long)]
    pub force: bool,
    /// Stop before the file grows past this size, such as 100MB; off sets no limit
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = text::size)]
    pub max_size: u64,
}

/// Values stay text here: `config` parses every source alike.
#[derive(Args, Default)]
pub struct Capture {
    /// Keep spans of these types, such as s3,storage,os [default: all]
    #[arg(long = "type", value_name = "TYPES")]
    types: Vec<String>,
    /// Keep this share of traces, such as 0.01 [default: 1]
    #[arg(long, value_name = "RATE", allow_negative_numbers = true)]
    sample_rate: Option<String>,
    /// Give some operations a rate of their own, such as PutObject:1.0,GetObject:0.1
    #[arg(long, value_name = "RULES")]
    span_sampling: Vec<String>,
    /// Keep requests that take this long, such as 500ms, whatever the sample rate
    #[arg(long, value_name = "TIME")]
    keep_slow: Option<String>,
    /// Keep requests with a 5xx, failed I/O or a client that gave up, whatever the sample rate
    #[arg(long, value_name = "on|off", num_args = 0..=1, default_missing_value = "on")]
    keep_errors: Option<String>,
    /// Report a request that makes no progress for this long [default: 10s with --keep-slow]
    #[arg(long, value_name = "TIME")]
    stuck_after: Option<String>,
    /// Join the trace of a caller that sends traceparent or B3 headers [default: on]
    #[arg(long, value_name = "on|off")]
    application_aware: Option<String>,
    /// Keep what such a caller sampled, and drop what it did not [default: on with an endpoint, else off]
    #[arg(long, value_name = "on|off", num_args = 0..=1, default_missing_value = "on")]
    follow_caller: Option<String>,
    /// Keep only requests for these buckets
    #[arg(long, value_name = "NAMES")]
    bucket: Vec<String>,
    /// Keep only requests for keys that start like this
    #[arg(long, value_name = "PREFIXES")]
    prefix: Vec<String>,
    /// Keep only requests with these access key ids
    #[arg(long, value_name = "IDS")]
    user: Vec<String>,
    /// Keep only requests from these addresses or networks
    #[arg(long, value_name = "NETWORKS")]
    client: Vec<String>,
    #[command(flatten)]
    identity: IdentityFlags,
    /// Hash or drop names, such as bucket,key,user=drop,client=drop [without a value: hash all four]
    #[arg(long, value_name = "FIELDS", num_args = 0..=1, default_missing_value = "all")]
    redact: Vec<String>,
    /// Lower the sample rates while the agent uses more than this share of a core, such as 20%
    #[arg(long, value_name = "SHARE", allow_negative_numbers = true)]
    pub max_cpu: Option<CpuBudget>,
    /// Give always to keep every probe attached, also on a busy server at a low sample rate
    #[arg(long, value_name = "auto|always", env = "BOREHOLE_DEEP_TIER", default_value = "auto")]
    pub deep_tier: deep_tier::Mode,
    /// On a busy server, sample in one short slot in each period of this length; use one value on all nodes [default: 10s for run, otherwise 3s]
    #[arg(long, value_name = "TIME", env = "BOREHOLE_SLOT_PERIOD")]
    pub slot_period: Option<SlotPeriod>,
    /// Serve /metrics, /healthz and /readyz here, such as :9464 [default: no port is open]
    #[arg(long, value_name = "ADDR", value_parser = |typed: &str| peer::listening(typed, 9464))]
    pub metrics_listen: Option<SocketAddr>,
    /// Count other processes' I/O on the servers' disks; give all, off, or names such as sda
    #[arg(long, value_name = "DISKS", env = "BOREHOLE_DRIVE_USERS", default_value = "all")]
    pub drive_users: DriveChoice,
    /// Read the bucket from hosts below this domain; MinIO's MINIO_DOMAIN needs no flag
    #[arg(long = "s3-domain", value_name = "DOMAIN")]
    pub domains: Vec<String>,
    #[command(flatten)]
    pub selectors: SelectorFlags,
    #[command(flatten)]
    pub peers: PeerFlags,
}

#[derive(Args, Default)]
struct IdentityFlags {
    /// Take the client from X-Forwarded-For when a request comes from these addresses or networks
    #[arg(long, value_name = "NETWORKS")]
    trusted_proxies: Vec<String>,
    /// Name the tenant of each access key, from this TOML file
    #[arg(long, value_name = "FILE")]
    tenants: Option<String>,
}

/// The entries for the flags that were given.
fn entries<const N: usize>(flags: [(Key, &[String]); N]) -> Vec<Entry> {
    let entry = |(key, values): (Key, &[String])| {
        let scope = if key.is_shared() { Scope::Agent } else { Scope::default_target() };
        let values = values.iter().map(|value| text::unquote(value).to_owned());
        match key {
            Key::Headers => Entry::new(&scope, key, &join_pairs(values), "--header"),
            _ => Entry::new(
                &scope,
                key,
                &values.collect::<Vec<_>>().join(","),
                &format!("--{}", key.name().replace('_', "-")),
            ),
        }
    };
    flags.into_iter().filter(|(_, values)| !values.is_empty()).map(entry).collect()
}

/// The flags of `top` that it shares with the other commands that capture.
#[derive(Args)]
pub struct TopCapture {
    #[command(flatten)]
    identity: IdentityFlags,
    /// Hash or drop names, as in `watch`; paths are then not shown
    #[arg(long, value_name = "FIELDS", num_args = 0..=1, default_missing_value = "all")]
    redact: Vec<String>,
    /// Read the bucket from hosts below this domain
    #[arg(long = "s3-domain", value_name = "DOMAIN")]
    domains: Vec<String>,
    #[command(flatten)]
    selectors: SelectorFlags,
    #[command(flatten)]
    peers: PeerFlags,
}

impl From<TopCapture> for Capture {
    /// It follows every request and file call. The sample gives each user's work on the drives.
    fn from(TopCapture { identity, redact, domains, selectors, peers }: TopCapture) -> Self {
        let types =
            TraceType::ALL.iter().filter(|it| !matches!(it, TraceType::Wait | TraceType::Network));
        Self {
            types: types.map(|it| it.name().into()).collect(),
            sample_rate: Some("0.25".into()),
            application_aware: Some("off".into()),
            identity,
            redact,
            domains,
            selectors,
            peers,
            ..Self::default()
        }
    }
}

impl Capture {
    /// It reads every request, and nothing below them.
    pub fn of_requests(selectors: SelectorFlags) -> Self {
        Self {
            types: vec!["s3".into()],
            sample_rate: Some("0".into()),
            selectors,
            ..Self::default()
        }
    }

    /// The first of its flags that a running agent cannot follow, since it has its own.
    pub fn flag_for_own_probes(&self) -> Option<&'static str> {
        let choice = self.selectors.choice();
        let flags = [
            ("the selectors", !choice.selectors.is_empty() || choice.pods.node.is_some()),
            ("--s3-domain", !self.domains.is_empty()),
            ("--tenants", self.identity.tenants.is_some()),
            ("--max-cpu", self.max_cpu.is_some()),
            ("--metrics-listen", self.metrics_listen.is_some()),
        ];
        flags.into_iter().find(|(_, is_given)| *is_given).map(|(flag, _)| flag)
    }

    pub fn options(&self) -> Options {
        Options {
            servers: self.selectors.choice(),
            domains: self.domains.clone(),
            peers: self.peers.options(),
            drive_users: self.drive_users.clone(),
            deep_tier: self.deep_tier,
            slot_period: self.slot_period.unwrap_or_default(),
            max_cpu: self.max_cpu,
            metrics_listen: self.metrics_listen,
        }
    }

    pub fn entries(&self) -> Vec<Entry> {
        entries([
            (Key::Type, &self.types),
            (Key::SampleRate, self.sample_rate.as_slice()),
            (Key::SpanSampling, &self.span_sampling),
            (Key::KeepSlow, self.keep_slow.as_slice()),
            (Key::KeepErrors, self.keep_errors.as_slice()),
            (Key::StuckAfter, self.stuck_after.as_slice()),
            (Key::ApplicationAware, self.application_aware.as_slice()),
            (Key::FollowCaller, self.follow_caller.as_slice()),
            (Key::Bucket, &self.bucket),
            (Key::Prefix, &self.prefix),
            (Key::User, &self.user),
            (Key::Client, &self.client),
            (Key::TrustedProxies, &self.identity.trusted_proxies),
            (Key::Tenants, self.identity.tenants.as_slice()),
            (Key::Redact, &self.redact),
        ])
    }
}

#[derive(Args)]
#[command(next_help_heading = "Export")]
pub struct Export {
    /// The collector's OTLP address, such as http://localhost:4318
    #[arg(long, value_name = "URL")]
    pub endpoint: Option<String>,
    /// http/protobuf or grpc [default: http/protobuf]
    #[arg(long)]
    protocol: Option<String>,
    /// Send this header with each request (repeatable)
    #[arg(long = "header", value_name = "NAME=VALUE")]
    headers: Vec<String>,
    /// Trust this authority instead of the system's
    #[arg(long, value_name = "PEM")]
    tls_ca: Option<String>,
    /// Present this client certificate
    #[arg(long, value_name = "PEM")]
    tls_cert: Option<String>,
    /// The client certificate's key
    #[arg(long, value_name = "PEM")]
    tls_key: Option<String>,
    /// Read targets from this TOML file
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Read the ozone.tracing.* keys from this ozone-site.xml
    #[arg(long, value_name = "FILE")]
    pub ozone_site: Option<PathBuf>,
}

impl Export {
    pub fn entries(&self) -> Vec<Entry> {
        let mut entries = entries([
            (Key::Endpoint, self.endpoint.as_slice()),
            (Key::Protocol, self.protocol.as_slice()),
            (Key::Headers, &self.headers),
            (Key::TlsCa, self.tls_ca.as_slice()),
            (Key::TlsCert, self.tls_cert.as_slice()),
            (Key::TlsSecret, self.tls_key.as_slice()),
        ]);
        entries.extend(
            self.endpoint
                .as_ref()
                .map(|_| Entry::new(&Scope::default_target(), Key::Enable, "on", "--endpoint")),
        );
        entries
    }
}
