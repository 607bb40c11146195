//! The commands. This is the edge where errors become one line and an exit code.

mod alert_flags;
mod analyze;
pub mod arguments;
mod captures;
mod cluster;
mod doctor;
mod flight;
mod gather;
mod history_flags;
mod output_file;
mod progress;
mod reading;
mod record;
mod remote;
mod replay;
mod requests;
mod run;
mod scope_flags;
mod show;
mod source;
mod status;
mod top;
mod types;
mod ui;
mod unused_flags;
mod watch;
mod window;

use std::{io::Write, path::PathBuf, process::ExitCode};

use anyhow::Context;
use arguments::{Command, CommandLine, Export};
use borehole_model::{
    humanize,
    profile::{self, Profile},
    text::{self, Escaped},
    trace_type::TypeSet,
};
use clap::{CommandFactory, error::ErrorKind};

use crate::{
    config::{
        self, ConfigError, Entry, Key, Live, Scope, Settings, Shown, Sources, Target, local_target,
    },
    daemon::{notices, trace},
};

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    start_logging();
    humanize::use_local_zone();
    let outcome = match unused_flags::parse(std::env::args_os()) {
        Ok(line) => add_profiles(&line.profiles).and_then(|()| run(line.command)),
        Err(help)
            if !help.use_stderr()
                || help.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand =>
        {
            help.exit()
        }
        Err(mistake) => Err(ConfigError(one_line(&mistake)).into()),
    };
    let code = outcome.unwrap_or_else(|error| {
        log::error!("{}", text::with_causes(error.as_ref()));
        ExitCode::from(if error.is::<ConfigError>() { 2 } else { 1 })
    });
    borehole_probe::capture::await_safe_exit();
    code
}

fn add_profiles(paths: &[PathBuf]) -> anyhow::Result<()> {
    let read = |path: &PathBuf| {
        Profile::parse(&config::read_text(path)?)
            .map_err(|problem| ConfigError(format!("invalid profile {path:?}: {problem}")))
    };
    profile::add(paths.iter().map(read).collect::<Result<_, _>>()?);
    Ok(())
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Doctor { agent, selectors, export } => {
            return Ok(doctor::run(
                &selectors,
                &exporting(Vec::new(), &export)?.targets,
                &agent.control,
            ));
        }
        Command::Types => types::run(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut CommandLine::command(), "borehole", &mut script);
            analyze::print(&String::from_utf8_lossy(&script))?
        }
        Command::ManualPages { dir } => clap_mangen::generate_to(CommandLine::command(), &dir)
            .with_context(|| format!("cannot write into {dir:?}"))?,
        Command::StatfsHelper => borehole_probe::resources::statfs::serve(),
        Command::Config { agent, action } => remote::config(&agent.control, action)?,
        Command::Status { agents, peers, json } => status::run(&agents, &peers, json)?,
        Command::Watch { capture, limit, agents } => watch::run(&capture, &limit, &agents)?,
        Command::Show(arguments) => show::run(arguments)?,
        Command::Requests(arguments) => requests::run(arguments)?,
        Command::Ui(arguments) => ui::run(arguments)?,
        Command::Record { capture, limit, recording, cluster } => {
            record::run(capture, limit.duration, &recording, &cluster)?
        }
        Command::Replay { files, types, shift_to_now, export } => {
            let Some(link) =
                exporting(Vec::new(), &export)?.targets.into_iter().find_map(|target| target.link)
            else {
                return Err(
                    ConfigError("no collector to send to; add --endpoint URL".into()).into()
                );
            };
            let types = types.into_iter().reduce(TypeSet::union).unwrap_or(TypeSet::ALL);
            replay::run(&files, link, types, shift_to_now)?;
        }
        Command::Analyze(arguments) => analyze::run(arguments)?,
        Command::Proxy { capture, limit, export, cluster } => {
            let Settings { mut targets, mut shown } = exporting(capture.entries(), &export)?;
            if targets.is_empty() {
                return Err(ConfigError(
                    "no collector to export to; add --endpoint URL, or use `borehole watch`".into(),
                )
                .into());
            }
            let plan = limit.plan();
            if !cluster.cluster {
                return trace::run_and_report(capture.options(), targets, plan)
                    .map(|()| ExitCode::SUCCESS);
            }
            let (target, losses) = (targets.remove(0), plan.losses.clone());
            let many = "--cluster streams to one collector; choose it with --endpoint";
            anyhow::ensure!(targets.is_empty(), ConfigError(many.into()));
            shown.retain(|shown| shown.scope == Scope::Target(target.name.clone()));
            notices::stopped(gather::run(&cluster, &capture, target, &shown, plan)?, &losses);
        }
        Command::Run(arguments) => run::run(*arguments)?,
        Command::Dump { agent, output, force } => {
            flight::dump(&agent.control, output.as_deref(), force)?
        }
        Command::Top(arguments) => top::run(arguments)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn sources(flags: Vec<Entry>, export: &Export) -> Result<Sources, ConfigError> {
    Ok(Sources {
        flags: [flags, export.entries()].concat(),
        settings_file: export.config.clone(),
        ozone_site: export.ozone_site.clone(),
        environment: Sources::own_environment()?,
        ..Sources::default()
    })
}

/// The target of `watch` and `record`. They show an operator what the server did, so they go by
/// their own rate, whatever an application decided for its traces.
fn own_target(mut flags: Vec<Entry>) -> Result<(Target, Vec<Shown>), ConfigError> {
    flags.push(Entry::new(&Scope::default_target(), Key::FollowCaller, "off", "the command"));
    local_target(flags)
}

/// The enabled targets of a command that runs once. With `--endpoint`, that one alone.
fn exporting(flags: Vec<Entry>, export: &Export) -> Result<Settings, ConfigError> {
    let sources = sources(flags, export)?;
    let mut settings = sources.resolve(&sources.read_files()?, &Live::default())?;
    sources.check_flags(&settings)?;
    settings.targets.truncate(if export.endpoint.is_some() { 1 } else { usize::MAX });
    settings.targets.retain(|target| target.link.is_some() || target.metrics.is_some());
    Ok(settings)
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
                log::Level::Error => writeln!(out, "borehole: error: {}", Escaped(&message)),
                log::Level::Warn => writeln!(out, "borehole: warning: {}", Escaped(&message)),
                log::Level::Info => writeln!(out, "borehole: {}", Escaped(&message)),
                _ => message
                    .lines()
                    .try_for_each(|line| writeln!(out, "borehole: debug: {}", Escaped(line))),
            }
        })
        .target(env_logger::Target::Pipe(Box::new(progress::LogWriter)))
        .init();
}
