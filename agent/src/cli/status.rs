//! `status`: how a running agent is doing, or every agent of a cluster.

use std::fmt::Write as _;

use anyhow::{Result, bail, ensure};
use borehole_analysis::present::table::Table;
use borehole_engine::tier::Reason;
use borehole_history::Kind;
use borehole_model::{
    humanize::{counted, date_time, duration, size},
    live_finding::LiveFinding,
    text::Escaped,
    trace_type::TraceType,
    usage::proxy_advice,
};
use itertools::Itertools;
use serde_json::json;

use super::{
    cluster::Cluster,
    remote::{ask, print, print_json},
    scope_flags::{AgentFlags, PeerFlags},
};
use crate::{
    config::ConfigError,
    control::{Answer, DeepTierStatus, HistoryStatus, Request, Status},
};

const COLUMNS: usize = 160;

pub fn run(agents: &AgentFlags, peers: &PeerFlags, json: bool) -> Result<()> {
    if agents.cluster {
        return of_cluster(Cluster::find(&peers.options(), &agents.socket())?, json);
    }
    ensure!(peers.options().is_empty(), ConfigError("to ask the peers, add --cluster".into()));
    let Answer::Status(status) = ask(&agents.socket(), &Request::Status)? else {
        bail!("the agent did not send its status")
    };
    if json {
        return print_json(&status);
    }
    print(&describe(&status)?);
    Ok(())
}

/// It prints what it has, and then fails if an agent is missing.
fn of_cluster(cluster: Cluster, json: bool) -> Result<()> {
    let (all, mut agents) = (cluster.agents.len() + cluster.missing, Vec::new());
    for (address, answer) in cluster.ask_all(Request::Status) {
        match answer {
            Ok(Answer::Status(status)) => agents.push((address, status)),
            Ok(Answer::Refused(problem)) | Err(problem) => {
                log::warn!("going on without the agent at {address}: {problem}")
            }
            Ok(_) => log::warn!("the agent at {address} did not send its status"),
        }
    }
    if json {
        let each =
            agents.iter().map(|(address, status)| json!({ "address": address, "status": status }));
        print_json(&json!({ "agents": each.collect::<Vec<_>>(), "missing": all - agents.len() }))?;
    } else {
        let statuses = || agents.iter().map(|(_, status)| status);
        let rows = agents.iter().map(|(address, status)| row(&address.to_string(), status));
        let headings =
            ["node", "agent", "version", ">servers", ">peers", ">history", "back to", ">lost"];
        let mut text = Table::new(headings, rows).lines(COLUMNS).join("\n") + "\n";
        for status in statuses() {
            problems(status)
                .try_for_each(|it| writeln!(text, "{}: {}", Escaped(&status.node), Escaped(it)))?;
        }
        let findings = statuses().flat_map(|status| &status.findings).unique_by(|it| it.key());
        describe_findings(&mut text, &findings.cloned().collect::<Vec<_>>())?;
        print(&text);
    }
    ensure!(
        agents.len() == all,
        "only {} of {} answered",
        agents.len(),
        counted(all as u64, "agent")
    );
    Ok(())
}

fn row(address: &str, status: &Status) -> [String; 8] {
    let (servers, peers, history) = (&status.servers, &status.peers, status.history.as_ref());
    [
        status.node.clone(),
        address.into(),
        status.version.clone(),
        format!("{} of {}", servers.iter().filter(|it| it.traced).count(), servers.len()),
        format!("{} of {}", peers.iter().filter(|it| it.problem.is_none()).count(), peers.len()),
        history.map_or("off".into(), |history| size(history.bytes)),
        history
            .and_then(|it| it.oldest_unix_ns.values().min())
            .map_or("-".into(), |it| date_time(*it)),
        status.losses.values().sum::<u64>().to_string(),
    ]
}

fn problems(status: &Status) -> impl Iterator<Item = &String> {
    let of_history = status.history.iter().flat_map(|history| &history.problem);
    status
        .settings_problem
        .iter()
        .chain(of_history)
        .chain(status.targets.iter().flat_map(|it| &it.problem))
}

fn describe_findings(text: &mut String, findings: &[LiveFinding]) -> std::fmt::Result {
    writeln!(text, "\nfindings{}", if findings.is_empty() { ": none open" } else { "" })?;
    findings.iter().try_for_each(
        |LiveFinding { cause, severity, summary, start_unix_ns, .. }| {
            writeln!(
                text,
                "  {cause} ({severity}), since {}: {}",
                date_time(*start_unix_ns),
                Escaped(summary)
            )
        },
    )
}

fn describe_history(text: &mut String, history: &HistoryStatus) -> std::fmt::Result {
    let limit =
        if history.max_bytes == u64::MAX { "any size".into() } else { size(history.max_bytes) };
    writeln!(text, "\nhistory: {}, {} of {limit}", history.dir.display(), size(history.bytes))?;
    history
        .problem
        .iter()
        .try_for_each(|it| writeln!(text, "  not being written: {}", Escaped(it)))?;
    Kind::ALL.map(Kind::name).into_iter().try_for_each(|name| {
        let oldest =
            history.oldest_unix_ns.get(name).map(|time| format!("since {}", date_time(*time)));
        writeln!(text, "  {name:<25}{}", oldest.as_deref().unwrap_or("none"))
    })
}

fn describe_deep_tier(text: &mut String, deep_tier: &DeepTierStatus) -> std::fmt::Result {
    let now = deep_tier.on_for.as_ref().map_or("off".into(), |reason| format!("on ({reason})"));
    let share = deep_tier.share * 100.0;
    writeln!(text, "\ndeep tier: {now}, and on for {share:.1}% of the last minute")?;
    if let Some(problem) = &deep_tier.problem {
        writeln!(text, "  not switched for now: {}", Escaped(problem))?;
    }
    for reason in Reason::ALL {
        if let Some(seconds) = deep_tier.seconds_on.get(reason.name()).filter(|it| **it > 0.0) {
            let time = duration((seconds * 1e9) as u64);
            writeln!(text, "  {:<15}{time:>9}  {}", reason.name(), reason.description())?;
        }
    }
    Ok(())
}

fn describe(status: &Status) -> Result<String, std::fmt::Error> {
    let state = if status.probes_attached { "probes attached" } else { "idle, no probe attached" };
    let mut text = format!(
        "borehole {} (pid {}): {state}; {} events\n",
        status.version, status.pid, status.events
    );
    if let Some(problem) = &status.settings_problem {
        writeln!(text, "keeping the old settings: {}", Escaped(problem))?;
    }
    if let Some(ceiling) = status.rate_ceiling {
        writeln!(text, "over --max-cpu, so no rate is above {ceiling:.4}")?;
    }
    status
        .untrusted_proxy
        .iter()
        .try_for_each(|it| writeln!(text, "{}", proxy_advice(&it.to_string())))?;
    if let Some(history) = &status.history {
        describe_findings(&mut text, &status.findings)?;
        describe_history(&mut text, history)?;
    }
    status.deep_tier.iter().try_for_each(|deep_tier| describe_deep_tier(&mut text, deep_tier))?;
    writeln!(text, "\nservers{}", if status.servers.is_empty() { ": none found" } else { "" })?;
    for server in &status.servers {
        writeln!(
            text,
            "  {} (pid {}): {}",
            Escaped(&server.name),
            server.pid,
            if server.traced { "traced" } else { "not traced" }
        )?;
        server
            .tls
            .iter()
            .try_for_each(|library| writeln!(text, "    TLS is read through {library}"))?;
        server
            .tls_problem
            .iter()
            .try_for_each(|cause| writeln!(text, "    TLS cannot be read: {cause}"))?;
    }
    writeln!(text, "\ntargets")?;
    for target in &status.targets {
        let Some(endpoint) = target.enabled.then(|| {
            target.endpoint.as_deref().unwrap_or(if target.flight {
                "the flight recorder"
            } else if target.history {
                "the history"
            } else {
                "a command that has asked this agent"
            })
        }) else {
            writeln!(text, "  {}: off", target.name)?;
            continue;
        };
        let types = if target.types.len() == TraceType::ALL.len() {
            "all".into()
        } else {
            target.types.join(",")
        };
        let lost: u64 = target.losses.values().sum();
        writeln!(text, "  {}: {endpoint}, type {types}, rate {}", target.name, target.sample_rate)?;
        writeln!(
            text,
            "    {} spans delivered, {} queued, {lost} lost",
            target.spans_delivered, target.spans_queued
        )?;
        if let Some(problem) = &target.problem {
            writeln!(text, "    failing: {}", Escaped(problem))?;
        }
    }
    if !status.peers.is_empty() {
        writeln!(text, "\npeers")?;
    }
    for peer in &status.peers {
        let state = match (&peer.problem, peer.clock_ahead_ns.zip(peer.clock_error_ns)) {
            (Some(problem), _) => format!("not joined: {}", Escaped(problem)),
            (None, Some((ahead, error))) if ahead.unsigned_abs() > error => {
                let side = if ahead > 0 { "ahead" } else { "behind" };
                format!("joined; its clock is {} {side}", duration(ahead.unsigned_abs()))
            }
            (None, _) => "joined".into(),
        };
        writeln!(text, "  {}: {state}", peer.address)?;
    }
    writeln!(text, "\nlosses")?;
    status.losses.iter().try_for_each(|(name, count)| writeln!(text, "  {name:<24}{count}"))?;
    Ok(text)
}
