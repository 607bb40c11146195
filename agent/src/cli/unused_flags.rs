//! Refuses a flag that would have no effect beside the others on the command line.
//! Flags that describe a target also depend on the settings, so `config` checks those.

use std::ffi::OsString;

use borehole_model::{
    text::switch,
    trace_type::{TraceType, TypeSet},
};
use clap::{ArgMatches, CommandFactory, FromArgMatches, error::ErrorKind, parser::ValueSource};

use super::{
    arguments::{Capture, Command, CommandLine, ConfigAction},
    scope_flags::PeerFlags,
};
use crate::{config::Key, daemon::deep_tier};

pub fn parse(
    arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>,
) -> Result<CommandLine, clap::Error> {
    let matches = CommandLine::command().try_get_matches_from(arguments)?;
    let line = CommandLine::from_arg_matches(&matches)?;
    let innermost = std::iter::successors(Some(&matches), |it| Some(it.subcommand()?.1)).last();
    match unused(&line, innermost.unwrap_or(&matches)) {
        Some(problem) => Err(clap::Error::raw(ErrorKind::ValueValidation, problem)),
        None => Ok(line),
    }
}

/// What is wrong, and its fix.
fn unused(line: &CommandLine, matches: &ArgMatches) -> Option<&'static str> {
    // A default, or a variable that is set for all commands, is no mistake.
    let is_typed = |id| matches.value_source(id) == Some(ValueSource::CommandLine);
    let has_profile = !line.profiles.is_empty();
    let control_with_peer = |peers: &PeerFlags| {
        (is_typed("control") && !peers.options().is_empty()).then_some(
            "--control has no effect with --peer, which names the agents to ask; leave one of them out",
        )
    };
    let unused_period = |capture: &Capture| {
        (is_typed("slot_period") && capture.deep_tier == deep_tier::Mode::Always)
            .then_some("--slot-period has no effect with --deep-tier always; leave one of them out")
    };
    let of_capture = |capture: &Capture| {
        let counts_users = is_typed("drive_users") && !capture.drive_users.is_off();
        unused_follow_caller(capture).or(unused_period(capture)).or_else(|| {
            (counts_users && !wants_drive_users(capture)).then_some(
                "--drive-users has no effect without the types wait and disk; add both to --type",
            )
        })
    };
    match &line.command {
        Command::Record { capture, cluster, .. } | Command::Proxy { capture, cluster, .. } => {
            match cluster.cluster {
                true if has_profile || is_typed("drive_users") => Some(
                    "--profile and --drive-users have no effect with --cluster; give them to each agent's `borehole run`",
                ),
                true if is_typed("deep_tier") || is_typed("slot_period") => Some(
                    "--deep-tier and --slot-period have no effect with --cluster; give them to each agent's `borehole run`",
                ),
                true => control_with_peer(&capture.peers).or(unused_follow_caller(capture)),
                false => of_capture(capture),
            }
        }
        Command::Watch { capture, agents, .. } if agents.cluster => control_with_peer(&capture.peers).or(of_capture(capture)),
        Command::Watch { capture, .. } => of_capture(capture),
        // Its types and its targets can change while it runs.
        Command::Run(run) => unused_follow_caller(&run.capture).or(unused_period(&run.capture)),
        Command::Top(top) => top.limit.duration.filter(|time| *time <= top.interval).map(|_| {
            "--duration ends before the first frame; make it longer than --interval, or use --once"
        }),
        Command::Analyze(_) | Command::Show(_) | Command::Ui(_) | Command::Doctor { .. } => None,
        _ if has_profile => Some(
            "--profile has no effect on this command; give it to the command that traces or analyzes",
        ),
        Command::Config {
            action: ConfigAction::Set { reach, .. } | ConfigAction::Reset { reach, .. },
            ..
        } if reach.cluster => control_with_peer(&reach.peers),
        _ => None,
    }
}

fn value_of(capture: &Capture, key: Key) -> Option<String> {
    capture.entries().into_iter().find(|entry| entry.key == key).map(|entry| entry.value)
}

/// A mistake in the value is left for `config` to explain.
fn wants_drive_users(capture: &Capture) -> bool {
    let types = value_of(capture, Key::Type).and_then(|typed| typed.parse::<TypeSet>().ok());
    types.is_none_or(|types| types.contains(TraceType::Wait) && types.contains(TraceType::Disk))
}

fn unused_follow_caller(capture: &Capture) -> Option<&'static str> {
    let is = |key, wanted| value_of(capture, key).is_some_and(|it| switch(&it) == Ok(wanted));
    (is(Key::FollowCaller, true) && is(Key::ApplicationAware, false)).then_some(
        "--follow-caller has no effect with --application-aware off, which ignores callers; leave one of them out",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn problem(arguments: &str) -> Option<String> {
        parse(format!("borehole {arguments}").split(' ')).err().map(|error| error.to_string())
    }

    #[test]
    fn a_flag_that_would_do_nothing_is_refused_by_name() {
        for (arguments, flag) in [
            ("record --cluster --profile p", "--profile"),
            ("--profile p proxy --cluster", "--profile"),
            ("record --cluster --drive-users off", "--drive-users"),
            ("record --cluster --control c --peer a", "--control"),
            ("config --control c set target a=b --cluster --peer a", "--control"),
            ("config reset --cluster --peer a --control c", "--control"),
            ("watch --type s3,wait --drive-users sda", "--drive-users"),
            ("run --application-aware off --follow-caller", "--follow-caller"),
            ("top --duration 2s", "--duration"),
            ("status --profile p", "--profile"),
            ("replay file --profile p", "--profile"),
            ("config get --profile p", "--profile"),
            ("dump --force", "--output"),
        ] {
            assert!(problem(arguments).is_some_and(|it| it.contains(flag)), "{arguments}");
        }
    }

    #[test]
    fn the_same_flags_are_taken_where_they_work() {
        for arguments in [
            "record --profile p --drive-users sda",
            "record --cluster --control c",
            "proxy --cluster --peer a",
            "config set target a=b --cluster --peer a",
            "config reset --cluster --control c",
            "watch --type wait --type disk --drive-users sda",
            "watch --type s3 --drive-users off --follow-caller",
            "run --type s3 --drive-users sda",
            "top --duration 2s --interval 1s",
            "analyze file --profile p",
            "doctor --profile p",
            "dump --force -o file",
        ] {
            assert_eq!(problem(arguments), None, "{arguments}");
        }
    }
}
