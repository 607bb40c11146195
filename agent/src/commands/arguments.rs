//! The command line.

use std::{path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand};

use crate::{
    discover::Selectors,
    export::{Destination, Endpoint, Header, Protocol, Tls},
    text,
    trace_type::TypeSet,
};

/// Traces unmodified storage servers from the S3 request to the drive
#[derive(Parser)]
#[command(name = "borehole", version, after_help = "Start with: sudo borehole watch")]
pub struct CommandLine {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run as a long-lived agent: find servers and export their traces
    Run {
        #[command(flatten)]
        capture: Capture,
        #[command(flatten)]
        export: Export,
    },
    /// Print traces as trees as they finish; needs no collector
    Watch {
        #[command(flatten)]
        limit: Limit,
        #[command(flatten)]
        capture: Capture,
    },
    /// Stream traces to a collector until Ctrl-C or --duration
    Proxy {
        #[command(flatten)]
        limit: Limit,
        #[command(flatten)]
        capture: Capture,
        #[command(flatten)]
        export: Export,
    },
    /// Check whether this host and its servers can be traced, and say how to fix what cannot
    Doctor {
        #[command(flatten)]
        selectors: Selectors,
        #[command(flatten)]
        export: Export,
    },
}

#[derive(Args)]
pub struct Limit {
    /// Stop after this long, such as 30s or 5m
    #[arg(long, value_parser = text::duration)]
    pub duration: Option<Duration>,
}

#[derive(Args)]
pub struct Capture {
    /// Keep spans of these types, such as s3,storage,os [default: all]
    #[arg(long = "type", value_name = "TYPES")]
    types: Vec<TypeSet>,
    /// Read the bucket from hosts below this domain; MinIO's MINIO_DOMAIN needs no flag
    #[arg(long = "s3-domain", value_name = "DOMAIN")]
    pub domains: Vec<String>,
    #[command(flatten)]
    pub selectors: Selectors,
}

impl Capture {
    pub fn types(&self) -> TypeSet {
        self.types.iter().copied().reduce(TypeSet::union).unwrap_or(TypeSet::ALL)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Export")]
pub struct Export {
    /// The collector's OTLP address, such as http://localhost:4318
    #[arg(long, value_name = "URL")]
    endpoint: Option<String>,
    /// http/protobuf or grpc
    #[arg(long, default_value = "http/protobuf")]
    protocol: Protocol,
    /// Send this header with each request (repeatable)
    #[arg(long = "header", value_name = "NAME=VALUE")]
    headers: Vec<String>,
    /// Trust this authority instead of the system's
    #[arg(long, value_name = "PEM")]
    tls_ca: Option<PathBuf>,
    /// Present this client certificate
    #[arg(long, value_name = "PEM")]
    tls_cert: Option<PathBuf>,
    /// The client certificate's key
    #[arg(long, value_name = "PEM")]
    tls_key: Option<PathBuf>,
}

impl Export {
    /// URLs and headers can hold secrets, so they are parsed here, where errors do not repeat them.
    pub fn destination(&self) -> Result<Option<Destination>, String> {
        let Some(endpoint) = &self.endpoint else { return Ok(None) };
        let headers: Result<_, _> =
            self.headers.iter().map(|header| header.parse::<Header>()).collect();
        Ok(Some(Destination {
            endpoint: endpoint
                .parse::<Endpoint>()
                .map_err(|fix| format!("invalid --endpoint: {fix}"))?,
            protocol: self.protocol,
            headers: headers.map_err(|fix| format!("invalid --header: {fix}"))?,
            tls: Tls {
                authority: self.tls_ca.clone(),
                certificate: self.tls_cert.clone(),
                key: self.tls_key.clone(),
            },
        }))
    }
}
