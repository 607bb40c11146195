//! `config`: reads and changes the settings of a running agent.

use std::{fmt::Write as _, io::Write as _, path::Path};

use anyhow::{Result, bail, ensure};
use borehole_model::text::Escaped;

use super::{arguments::ConfigAction, cluster::Cluster};
use crate::{
    config::{ConfigError, Key, Scope, Shown},
    control::{self, Answer, Request},
};

pub fn ask(socket: &Path, request: &Request) -> Result<Answer> {
    match control::ask(socket, request)? {
        Answer::Refused(reason) => {
            Err(ConfigError(format!("nothing was changed: {reason}")).into())
        }
        answer => Ok(answer),
    }
}

/// A closed pipe is the reader's business, not an error.
pub fn print(text: &str) {
    let _ = text
        .lines()
        .try_for_each(|line| writeln!(std::io::stdout(), "{}", Escaped(line.trim_end())));
}

pub fn config(socket: &Path, action: ConfigAction) -> Result<()> {
    let (request, reach) = match action {
        ConfigAction::Get { scope, keys, json } => return get(socket, scope, &keys, json),
        ConfigAction::Set { scope, pairs, lasting, reach } => {
            (Request::Set { scope: scope.parse()?, pairs, lasting }, reach)
        }
        ConfigAction::Reset { scope, keys, reach } => (Request::Reset { scope, keys }, reach),
    };
    if reach.cluster {
        return Cluster::find(&reach.peers.options(), socket)?.configure(request);
    }
    ensure!(
        reach.peers.options().is_empty(),
        ConfigError("to change the peers too, add --cluster".into())
    );
    if let Answer::Changed { warning: Some(warning) } = ask(socket, &request)? {
        log::warn!("{warning}");
    }
    Ok(())
}

fn get(socket: &Path, scope: Option<Scope>, keys: &[Key], json: bool) -> Result<()> {
    let Answer::Settings(mut shown) = ask(socket, &Request::Get)? else {
        bail!("the agent did not send its settings")
    };
    shown.retain(|shown| match &scope {
        Some(Scope::Agent) => shown.key.is_shared(),
        scope => scope.as_ref().is_none_or(|scope| *scope == shown.scope),
    });
    if let Some(scope) = scope.filter(|_| shown.is_empty()) {
        bail!("there is no {scope}; `borehole config get` lists the targets");
    }
    shown.retain(|shown| keys.is_empty() || keys.contains(&shown.key));
    if json {
        return print_json(&shown);
    }
    let mut text = String::new();
    for group in shown.chunk_by(|a, b| a.scope == b.scope) {
        writeln!(text, "{}", group[0].scope)?;
        for Shown { key, value, source, .. } in group {
            writeln!(text, "  {:<52} # {source}", format!("{}={}", key.name(), Escaped(value)))?;
        }
    }
    print(&text);
    Ok(())
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    let _ = writeln!(
        std::io::stdout(),
        "{}",
        borehole_model::text::escape_json(&serde_json::to_string_pretty(value)?)
    );
    Ok(())
}
