//! Snapshots of what users, their scripts and other agents depend on.
//! A change to one of them needs a reason, and usually an entry in the changelog.

use std::sync::Arc;

use borehole_engine::{assemble::testing::fuzz as wire, sample::Redaction};
use borehole_model::span::Trace;
use borehole_otlp::recording::span_lines;
use clap::CommandFactory;

use crate::{
    cli::arguments::CommandLine,
    config::Sources,
    control::Status,
    metrics::{
        self, Registry, Request,
        text::{Format, Page},
    },
    peer,
};

/// The traces that the fuzzer's seeds give, for each kind of traffic.
fn traces_of_fixed_events() -> Vec<Trace> {
    let to_minio = [wire::http_seeds(), wire::http2_seeds(), wire::grid_seeds()].concat();
    let to_ozone = [wire::hadoop_seeds(), wire::grpc_seeds()].concat();
    let of_minio = to_minio.iter().flat_map(|script| wire::to_minio(script));
    of_minio.chain(to_ozone.iter().flat_map(|script| wire::to_ozone(script))).collect()
}

fn help_of(command: &mut clap::Command) -> String {
    let own = command.render_long_help().to_string();
    let inner = command.get_subcommands_mut().filter(|it| it.get_name() != "help").map(help_of);
    [own].into_iter().chain(inner).collect::<Vec<_>>().join("\n")
}

#[test]
fn every_help_page() {
    let mut command = CommandLine::command();
    command.build();
    let pages = help_of(&mut command);
    // The help of a flag with a variable shows that variable's present value.
    let without_value =
        |line: &str| line.split_once("[env: ").map_or(line, |it| it.0).trim_end().to_owned();
    insta::assert_snapshot!(pages.lines().map(without_value).collect::<Vec<_>>().join("\n"));
}

#[test]
fn the_default_settings() {
    let settings = Sources::default().resolve(&Default::default(), &Default::default()).unwrap();
    let lines = settings.shown.iter().map(|shown| serde_json::to_string(shown).unwrap() + "\n");
    insta::assert_snapshot!(lines.collect::<String>());
}

#[test]
fn the_metrics_page() {
    let mut registry = Registry::new(Arc::default());
    let traces = traces_of_fixed_events();
    traces.iter().filter_map(Request::of).take(2).for_each(|request| registry.count(&request));
    let mut families = registry.families(&Redaction::default());
    families.extend(metrics::health::families(&Status::default()));
    let page = Page(&families, Format::Prometheus).to_string();
    let varies = ["borehole_cpu_seconds", "borehole_resident_memory", "borehole_build_info"];
    let lines = page.lines().filter(|line| !varies.iter().any(|name| line.starts_with(name)));
    insta::assert_snapshot!(lines.collect::<Vec<_>>().join("\n"));
}

#[test]
fn the_messages_between_agents() {
    let messages = peer::fuzz::seeds().into_iter().map(|bytes| const_hex::encode(bytes) + "\n");
    insta::assert_snapshot!(messages.collect::<String>());
}

#[test]
fn the_otlp_of_fixed_events() {
    let lines = span_lines(&traces_of_fixed_events(), &[]).unwrap().concat();
    let text = String::from_utf8(lines).unwrap().replace(env!("CARGO_PKG_VERSION"), "VERSION");
    insta::assert_snapshot!(text.replace(r#"{"traceId""#, "\n{\"traceId\""));
}
