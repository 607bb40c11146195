//! `borehole doctor`: tries each thing that tracing needs, and says how to fix what fails.

use std::{fmt::Display, io::Write, net::IpAddr, path::Path, process::ExitCode, time::Duration};

use borehole_model::{text::Escaped, trace_type::Depth, usage::proxy_advice};
use borehole_otlp::export::{self, Signal};
use borehole_probe::{
    binary::{BinaryError, Missing, Purpose},
    capture::{Coverage, Probes},
    discover::Found,
    error::BTF_PATH,
    host,
};

use super::{arguments::Capture, scope_flags::SelectorFlags};
use crate::{
    config::{Target, local_target},
    control::{self, Answer, Request},
    daemon::{
        agent::Agent,
        trace::{self, Plan},
    },
};

/// Without a running agent, requests are read for this long to find a proxy.
const LISTENING_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Report {
    failed: bool,
}

impl Report {
    fn line(&self, decision: &str, topic: &str, text: impl Display) {
        // A closed pipe must not turn into a panic.
        let _ =
            writeln!(std::io::stdout(), "{decision:<5} {topic:<13} {}", Escaped(&text.to_string()));
    }

    fn check<T>(
        &mut self,
        topic: &str,
        outcome: Result<T, impl Display>,
        describe: impl FnOnce(&T) -> String,
    ) -> Option<T> {
        match &outcome {
            Ok(value) => self.line("ok", topic, describe(value)),
            Err(problem) => self.line("FAIL", topic, problem),
        }
        self.failed |= outcome.is_err();
        outcome.ok()
    }
}

/// The address of an untrusted proxy that most requests come through.
fn find_proxy(selectors: &SelectorFlags, socket: &Path) -> Option<IpAddr> {
    let capture = Capture::of_requests(selectors.clone());
    if capture.flag_for_own_probes().is_none()
        && let Ok(Answer::Status(status)) = control::ask(socket, &Request::Status)
    {
        return status.untrusted_proxy;
    }
    let (target, mut proxy) =
        (Target { is_top: true, ..local_target(capture.entries()).ok()?.0 }, None);
    let mut look = |agent: &mut Agent| {
        proxy = agent.targets.proxy_detector.proxy();
        Ok(proxy.is_none())
    };
    // The report has said all that this would log.
    let level = log::max_level();
    log::set_max_level(log::LevelFilter::Off);
    let plan = Plan { duration: Some(LISTENING_TIME), look: Some(&mut look), ..Plan::default() };
    let _ = trace::run(capture.options(), vec![target], plan);
    log::set_max_level(level);
    proxy
}

pub fn run(selectors: &SelectorFlags, targets: &[Target], socket: &Path) -> ExitCode {
    let (mut report, servers) = (Report::default(), selectors.choice());
    let privileged = report.check("capabilities", host::check_privileges(), |()| {
        "CAP_BPF, CAP_PERFMON and CAP_SYS_PTRACE, or better".into()
    });
    let btf = report.check("BTF", host::read_btf(), |_| BTF_PATH.into());
    let kernel = format!("Linux {} on {}", host::kernel_release(), std::env::consts::ARCH);
    let mut probes = None;
    if privileged.is_some() && btf.is_some() {
        let everything = Coverage {
            depth: Depth::Drives,
            waits: true,
            network: true,
            drive_users: true,
            cpu_samples: true,
        };
        probes = report.check("kernel", Probes::load(everything, false), |(probes, _)| {
            let verified = probes
                .verified_instructions()
                .map(|count| format!(" (at most {count} instructions verified)"));
            let form = if probes.is_fast {
                ""
            } else {
                ", in their slower form; the faster needs Linux 6.9"
            };
            format!("{kernel} accepts the probes{}{form}", verified.unwrap_or_default())
        });
        if probes.as_ref().is_some_and(|(probes, _)| probes.switcher.is_none()) {
            let note = "every probe stays attached on this kernel, so a low sample rate saves less CPU; Linux 6.10 can detach them quickly";
            report.line("note", "deep tier", note);
        }
        if probes.as_ref().is_some_and(|(probes, _)| !probes.has_page_faults) {
            report.line(
                "note",
                "kernel",
                "reads of memory-mapped files give no spans before Linux 6.12",
            );
        }
        for subject in probes.iter().flat_map(|(probes, _)| &probes.untraced) {
            let note =
                format!("{subject} cannot be traced on this kernel; Linux 6.1 has what that needs");
            report.line("note", "kernel", note);
        }
    } else {
        report.line("skip", "kernel", format!("{kernel} was not tried; fix the above first"));
    }

    let none = servers.nothing_found();
    let found = servers.discovery(Vec::new()).map(|mut discovery| discovery.scan());
    match found
        .map_err(|error| error.to_string())
        .and_then(|found| if found.is_empty() { Err(none) } else { Ok(found) })
    {
        Ok(servers) => servers.iter().for_each(|found| {
            check_server(&mut report, found, probes.as_mut().map(|(probes, _)| probes))
        }),
        Err(problem) => _ = report.check("server", Err::<(), _>(problem), |()| String::new()),
    }

    drop(probes);
    if let Some(proxy) = (!report.failed).then(|| find_proxy(selectors, socket)).flatten() {
        report.line("note", "proxy", proxy_advice(&proxy.to_string()));
    }

    for Target { link, metrics, .. } in targets {
        let of_metrics = metrics.iter().map(|(link, _)| (Signal::Metrics, " metrics", link));
        for (signal, what, link) in link.iter().map(|it| (Signal::Traces, "", it)).chain(of_metrics)
        {
            let (endpoint, protocol) = (&link.destination.endpoint, link.destination.protocol);
            report.check("endpoint", export::check(signal, link), |()| {
                format!("{endpoint} accepts OTLP{what} over {protocol}")
            });
        }
    }
    ExitCode::from(u8::from(report.failed))
}

fn check_server(report: &mut Report, found: &Found, probes: Option<&mut Probes>) {
    let server = &found.server;
    let title = format!("{} (pid {})", server.name, server.pid);
    let unlinked = |cause: &dyn Display| {
        format!("{title}: S3 spans work, but file calls will not be under them: {cause}")
    };
    let seen = match (&*found.program.analysis, found.program.go().map(|go| &go.runtime)) {
        (Err(BinaryError::NotGo), _) => Ok(String::from(match server.profile {
            Some(_) if server.speaks_rpc => {
                "RPC and any S3, with OS and Disk under the call that they name"
            }
            _ if found.tokio_candidates().is_some() => {
                "S3, with OS and Disk under the request whose task of tokio makes them"
            }
            Some(profile) if profile.shares_threads => {
                "S3, with OS and Disk apart from the requests, since its threads serve many at once"
            }
            _ if server.speaks_rpc => {
                "S3 and RPC, with OS and Disk under a request that one thread serves alone, or whose key is in the path"
            }
            _ => {
                "S3, with OS and Disk under a request that one thread serves alone, or whose key is in the path"
            }
        })),
        (Err(error @ BinaryError::UnsupportedGo), _) => {
            Err(unlinked(&format!("{error}; upgrade the server if it is older, or else borehole")))
        }
        (Err(error @ BinaryError::Layout(_)), _) | (_, Some(Err(error))) => {
            Err(unlinked(&format!("{error}; upgrade borehole")))
        }
        (Ok(go), Some(Ok(_))) => {
            let layers = if go.code.is_empty() { "" } else { "Object, Storage, " };
            Ok(format!("S3, with {layers}OS and Disk under each request"))
        }
        (Err(error), _) => {
            Err(format!("{title} cannot be traced: {error}; select another process"))
        }
        (Ok(_), None) => return,
    };
    let stays_on = probes
        .as_ref()
        .is_some_and(|it| it.switcher.is_some() && !it.reads_at_socket_tracepoints(found));
    let attached = probes.map_or(Ok(()), |probes| {
        found.probes().try_for_each(|(number, file, set)| {
            let suits = probes.suits(found, set.purpose);
            if suits { probes.attach(server.pid, number, file, set) } else { Ok(()) }
        })
    });
    let seen = seen.and_then(|seen| attached.map(|()| seen).map_err(|error| unlinked(&error)));
    report.check("server", seen, |seen| format!("{title}: {seen}"));
    match found.tls() {
        Ok(library) => report.line("ok", "TLS", format!("{title}: read through {library}")),
        Err(cause) => report.line(
            "note",
            "TLS",
            format!(
                "{title}: requests over TLS cannot be read, as {cause}; the other types still flow"
            ),
        ),
    }
    if server.speaks_rpc {
        let note = "calls under the JDK's own TLS, or under SASL's privacy or integrity, give only time and bytes";
        report.line("note", "RPC", format!("{title}: {note}"));
    }
    if stays_on {
        let note = "its requests are read at its system calls, so the probes on those stay attached between slots";
        report.line("note", "deep tier", format!("{title}: {note}"));
    }
    let unmatched = found.program.go().map_or(&[][..], |go| &go.unmatched);
    if !unmatched.is_empty() {
        let remark = "lacks these functions of its profile, which costs only their own spans";
        report.line("note", "profile", format!("{title} {remark}: {}", short_names(unmatched)));
    }
    for Missing { purpose, names } in found.missing() {
        if !names.iter().all(|name| unmatched.contains(name)) {
            let (names, cost) = (short_names(names), cost_of_missing(*purpose));
            report.line(
                "note",
                "probes",
                format!("{title}: cannot find or probe {names}, so {cost}"),
            );
        }
    }
}

/// Go's names, with only the last part of each package's path.
fn short_names(names: &[&str]) -> String {
    names.iter().filter_map(|name| name.rsplit('/').next()).collect::<Vec<_>>().join(", ")
}

fn cost_of_missing(purpose: Purpose) -> &'static str {
    match purpose {
        Purpose::Goroutines | Purpose::Tokio(_) => "file calls will not be under their requests",
        Purpose::Tls | Purpose::TlsCalls | Purpose::Rustls => {
            "the TLS traffic that passes there cannot be read"
        }
        Purpose::Closes => "its requests are read at its system calls, which costs more CPU",
        Purpose::Streams => "if it serves HTTP/2, file calls will not be under those requests",
        Purpose::Requests => "any HTTP requests that it sends will have no spans",
        Purpose::Grid => "calls on the grid between its nodes will have no spans",
        Purpose::Grpc => "its gRPC calls will have no spans, and their work no parent",
        Purpose::Scheduler => "the time that goroutines wait will not be explained",
        Purpose::Pauses => "the pauses of its runtime will not be seen",
        Purpose::RocksDb => "its reads of RocksDB's tables will not be under their calls",
        Purpose::Layer(_) => "that function is seen only when it makes a system call",
    }
}
