//! The commands. This is the edge where errors become one line and an exit code.

mod arguments;
mod doctor;
mod pipeline;
mod scanner;
mod signals;
mod trace;

use std::{io::Write, process::ExitCode, sync::Arc};

use arguments::{Command, CommandLine, Export};
use clap::{Parser, error::ErrorKind};

use crate::{
    export::{Exporter, Outlet, terminal},
    loss::Losses,
    text::{self, Inert},
};

/// A mistake in how the command was typed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    start_logging();
    let outcome = match CommandLine::try_parse() {
        Ok(line) => run(line.command),
        Err(help)
            if !help.use_stderr()
                || help.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand =>
        {
            help.exit()
        }
        Err(mistake) => Err(Usage(one_line(&mistake)).into()),
    };
    outcome.unwrap_or_else(|error| {
        log::error!("{}", text::with_causes(error.as_ref()));
        ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
    })
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    let losses = Arc::<Losses>::default();
    let (capture, limit, outlet) = match command {
        Command::Doctor { selectors, export } => {
            return Ok(doctor::run(selectors, export.destination().map_err(Usage)?));
        }
        Command::Watch { capture, limit } => {
            (capture, limit.duration, terminal::start(losses.clone()))
        }
        Command::Proxy { capture, limit, export } => {
            (capture, limit.duration, collector(&export, &losses)?)
        }
        Command::Run { capture, export } => (capture, None, collector(&export, &losses)?),
    };
    trace::run(capture, limit, outlet, &losses).map(|()| ExitCode::SUCCESS)
}

fn collector(export: &Export, losses: &Arc<Losses>) -> anyhow::Result<Outlet> {
    let missing = "no collector to export to; add --endpoint URL, or use `borehole watch`";
    let destination = export.destination().map_err(Usage)?.ok_or_else(|| Usage(missing.into()))?;
    Ok(Exporter::new(&destination)?.start(losses.clone()))
}

fn one_line(mistake: &clap::Error) -> String {
    let rendered = mistake.to_string();
    let lines = rendered.lines().map(str::trim).filter(|line| !line.is_empty());
    let lines =
        lines.take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
    let message = lines.collect::<Vec<_>>().join(" ");
    let message = message.trim_start_matches("error: ");
    if mistake.kind() == ErrorKind::ValueValidation {
        message.to_owned()
    } else {
        format!("{message} (see --help)")
    }
}

fn start_logging() {
    let level =
        std::env::var("BOREHOLE_LOG").ok().and_then(|level| text::unquote(&level).parse().ok());
    env_logger::Builder::new()
        .filter_module(
            "borehole",
            level.unwrap_or(log::LevelFilter::Info).max(log::LevelFilter::Error),
        )
        .format(|out, record| {
            let message = record.args().to_string();
            match record.level() {
                log::Level::Error => writeln!(out, "borehole: error: {}", Inert(&message)),
                log::Level::Warn => writeln!(out, "borehole: warning: {}", Inert(&message)),
                log::Level::Info => writeln!(out, "borehole: {}", Inert(&message)),
                _ => message
                    .lines()
                    .try_for_each(|line| writeln!(out, "borehole: debug: {}", Inert(line))),
            }
        })
        .init();
}
