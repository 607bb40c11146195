//! Requests that got an error. Each kind of error goes to the fault that explains it, or else is a
//! finding of its own, with what those requests share.

use std::collections::BTreeMap;

use borehole_model::{
    humanize::{count, percent},
    profile::CLIENT_CLOSED_REQUEST,
};
use serde_json::json;

use super::drive_faults;
use crate::analyze::{
    Unit,
    breakdown::Place,
    contrast::{Description, Field, Population},
    findings::{Candidate, Cause, Context, Severity, harm::Harm, holders::Holders},
    labels::Label,
    request_log::Row,
    time_set::{SECOND, TimeSet},
};

const TOO_MANY_REQUESTS: u16 = 429;
const INSUFFICIENT_STORAGE: u16 = 507;
/// Clients ask such things in order to learn the answer: is it there, has it changed, is it set?
const ANSWERS: [u16; 5] = [404, 409, 412, 416, 501];
/// Fewer errors than this are no burst, if they are the server's and if they are the clients'.
const BURST: (f64, f64) = (5.0, 20.0);
/// The share of the requests that they are among, from which a client's errors are an incident.
const SHARE: f64 = 0.05;
/// Errors and their cause are seen up to this far apart.
const NEARBY: u64 = (4.0 * SECOND) as u64;
const MAX_KINDS: usize = 20;

/// The requests that got one kind of error.
struct Errors<'a, 'c> {
    context: &'c Context<'a>,
    status: u16,
    error: Label,
    rows: Vec<&'a Row>,
    count: f64,
    times: TimeSet,
}

pub fn explain<'a>(context: &Context<'a>, found: &mut Vec<Candidate<'a>>) {
    let mut by_kind = BTreeMap::<_, Vec<_>>::new();
    for row in context.analysis.log.requests().filter(|row| row.attributes.is_error()) {
        by_kind.entry((row.attributes.status, row.attributes.error)).or_default().push(row);
    }
    let errors = |((status, error), rows): ((u16, Label), Vec<&'a Row>)| {
        let times = rows
            .iter()
            .map(|row| [row.times()[0].min(row.end.saturating_sub(SECOND as u64)), row.end]);
        let (count, times): (f64, _) =
            (rows.iter().map(|it| it.count).sum(), TimeSet::new(times, 3.0 * SECOND));
        // Errors that come one at a time are measured against all the requests between them too.
        let are_scattered = count * SECOND <= 1.5 * times.total();
        let times = if are_scattered { TimeSet::new(times.bounds(), 0.0) } else { times };
        Errors { context, status, error, count, times, rows }
    };
    let mut kinds: Vec<_> = by_kind.into_iter().map(errors).collect();
    kinds.sort_by(|a, b| b.count.total_cmp(&a.count));
    kinds.into_iter().take(MAX_KINDS).for_each(|errors| errors.explain(found));
}

impl<'a> Errors<'a, '_> {
    fn code(&self) -> &'a str {
        &self.context.analysis.labels[self.error]
    }

    /// Such as `403 AccessDenied`.
    fn name(&self) -> String {
        let status =
            Some(self.status.to_string()).filter(|it| self.status >= 400 && it != self.code());
        let words: Vec<_> = status
            .into_iter()
            .chain(Some(self.code().into()).filter(|it: &String| !it.is_empty()))
            .collect();
        if words.is_empty() { "an error".into() } else { words.join(" ") }
    }

    fn is_refusal(&self) -> bool {
        self.status == TOO_MANY_REQUESTS
            || matches!(self.code(), "SlowDown" | "TooManyRequests" | "Busy")
    }

    fn has_client_left(&self) -> bool {
        self.status == CLIENT_CLOSED_REQUEST || self.code() == "client_disconnected"
    }

    fn is_the_servers(&self) -> bool {
        self.is_refusal()
            || !self.has_client_left()
                && !(400..500).contains(&self.status)
                && !ANSWERS.contains(&self.status)
    }

    fn is_burst(&self) -> bool {
        let kept: f64 = self.rows.iter().map(|row| f64::from(row.kept)).sum();
        kept >= BURST.0 && self.count >= if self.is_the_servers() { BURST.0 } else { BURST.1 }
    }

    /// Their share of all the requests of their time that this describes.
    fn share_of(&self, description: &Description) -> f64 {
        let alike = self
            .context
            .rows_during(&self.times)
            .filter(|row| !row.is_service && description.covers(&self.context.values(row)));
        self.population().weight(description) / alike.map(|row| row.count).sum::<f64>().max(1.0)
    }

    fn population(&self) -> Population<'a> {
        self.rows.iter().map(|row| (self.context.values(row), row.count)).collect()
    }

    fn units(&self) -> impl Iterator<Item = &'a Unit> + Clone {
        let kind = (self.status, self.error);
        self.context
            .analysis
            .units
            .iter()
            .filter(move |it| it.is_served() && (it.attributes.status, it.attributes.error) == kind)
    }

    fn coincide_with(&self, other: &Candidate) -> bool {
        let near = |row: &&&Row| {
            other.times.overlap([row.times()[0].saturating_sub(NEARBY), row.end + NEARBY]) > 0.0
        };
        self.rows.iter().filter(near).map(|row| row.count).sum::<f64>() >= self.count / 2.0
    }

    fn add_to(&self, cause: &mut Candidate) {
        *cause.failures.entry(self.name()).or_default() += self.count;
        cause.example = cause.example.or(self
            .units()
            .next()
            .map(|it| (it.trace, it.node))
            .filter(|_| cause.harm.units.is_empty()));
        if self.is_the_servers() {
            let is_grave = self.count >= BURST.0 && self.share_of(&Description::default()) >= SHARE;
            cause.severity =
                cause.severity.max(if is_grave { Severity::Critical } else { Severity::Warning });
        }
    }

    fn new_finding(&self, cause: Cause, subject: String, claim: String) -> Candidate<'a> {
        let mut found = Candidate {
            times: self.times.clone(),
            ..Candidate::new(cause, subject, claim, Harm::default())
        };
        self.add_to(&mut found);
        found
    }

    fn explain(&self, found: &mut Vec<Candidate<'a>>) {
        let lacks_space =
            self.status == INSUFFICIENT_STORAGE || self.code().contains("StorageFull");
        let is_full = |it: &Candidate| {
            it.cause == Cause::DriveFull
                || matches!(it.figures["error"].as_str(), Some("ENOSPC" | "EDQUOT"))
        };
        if lacks_space && !found.iter().any(is_full) {
            found.extend(drive_faults::fullest(self.context, &self.times));
        }
        let was_slow = self.rows.iter().map(|row| row.took * row.count).sum::<f64>()
            >= self.count * SECOND / 2.0;
        let can_explain = |it: &&mut Candidate| match it.cause {
            _ if lacks_space => is_full(it),
            _ if !self.coincide_with(it) || self.is_refusal() => false,
            Cause::RequestErrors | Cause::AdmissionLimit => false,
            // A server that cannot open a file or read a drive can take the key or the bucket for absent.
            Cause::DriveErrors
            | Cause::OpenFiles
            | Cause::ServerDown
            | Cause::Hang
            | Cause::DriveFull => {
                self.is_the_servers()
                    || self.has_client_left() && it.severity > Severity::Info
                    || self.is_new() && it.severity > Severity::Info && self.status == 404
                    || self.status == 403
                        && matches!(it.figures["error"].as_str(), Some("EACCES" | "EPERM"))
            }
            // A request that waits for long enough times out, or its client does.
            _ => {
                it.severity > Severity::Info
                    && was_slow
                    && (self.is_the_servers() || self.has_client_left())
            }
        };
        if let Some(cause) = found
            .iter_mut()
            .filter(can_explain)
            .max_by(|a, b| (a.severity, a.cost() as u64).cmp(&(b.severity, b.cost() as u64)))
        {
            return self.add_to(cause);
        }
        if !self.is_burst() {
            return;
        }
        let finding = match self.is_refusal() {
            true => Some(self.admission()),
            false => self.failed_service().or_else(|| self.on_their_own(was_slow)),
        };
        let Some(finding) = finding else { return };
        // Whatever makes requests slow also makes them hold their slots for longer.
        let slows_holders = |it: &&mut Candidate| {
            self.is_refusal()
                && it.severity > Severity::Info
                && it.harm.share >= 0.3
                && self.coincide_with(it)
        };
        found.iter_mut().filter(slows_holders).take(1).for_each(|cause| cause.precede(&finding));
        found.push(finding);
    }

    fn admission(&self) -> Candidate<'a> {
        let (context, times) = (self.context, &self.times);
        let held = |row: &Row| {
            if row.attributes.is_error() || row.is_service { 0.0 } else { row.took * row.count }
        };
        let at_once = context
            .rows_during(times)
            .map(|row| held(row) * times.share_of(row.times()))
            .sum::<f64>()
            / times.total();
        let holders = Holders::find(context, times, held, &self.population());
        let mut claim = format!(
            "The server refuses requests at its limit of concurrent requests: {} got {}, {} of all, while it served about {at_once:.0} at a time.",
            count(self.count.round() as u64),
            self.name(),
            percent(self.share_of(&Description::default()), 1.0)
        );
        claim.extend(
            holders.as_ref().map(|it| format!(" {} the time in those slots.", it.in_words())),
        );
        let subject = holders
            .map_or_else(|| context.name(self.rows[0].attributes.host).into(), |it| it.subject());
        self.new_finding(Cause::AdmissionLimit, subject, claim)
            .with(json!({ "concurrent_requests": at_once }))
    }

    fn failed_service(&self) -> Option<Candidate<'a>> {
        let analysis = self.context.analysis;
        let mut by_call = BTreeMap::<_, Vec<_>>::new();
        // A summary lacks the calls that it made while the deep tier was off.
        let shown = self
            .units()
            .map(|unit| (analysis.detail(unit).failed_call, unit))
            .filter(|(call, unit)| call.is_some() || !unit.flags.is_incomplete());
        shown.for_each(|(call, unit)| by_call.entry(call).or_default().push(unit));
        let (Some((place, error)), units) =
            by_call.into_iter().max_by_key(|(_, units)| units.len())?
        else {
            return None;
        };
        let (cause, kind, address) = match place {
            Place::NameServer(address) => (Cause::Dns, "name server", address),
            Place::Service(address) => (Cause::Dependency, "service at", address),
            _ => return None,
        };
        let address = self.context.name(address);
        let claim = format!(
            "The {kind} {address} fails: the server's calls to it end with {}.",
            self.context.name(error)
        );
        let example = Some((units[0].trace, units[0].node));
        let found = self.new_finding(cause, address.into(), claim);
        let is_grave = self.share_of(&Description::default()) >= SHARE;
        Some(Candidate {
            example,
            severity: if is_grave { Severity::Critical } else { Severity::Warning },
            ..found
        })
    }

    fn description(&self) -> Description<'a> {
        let others = self
            .context
            .rows_during(&self.times)
            .filter(|row| !row.is_service && !row.attributes.is_error());
        let mut description = self
            .population()
            .contrast(&others.map(|row| (self.context.values(row), row.count)).collect());
        // A refused request has moved no data.
        description.0.retain(|(field, _)| !matches!(field, Field::Error | Field::Size));
        description
    }

    /// Whether the same requests succeeded at other times.
    fn is_new(&self) -> bool {
        let mut same = Description(self.population().common());
        same.0.retain(|(field, _)| !matches!(field, Field::Error | Field::Size));
        let rows = self
            .context
            .analysis
            .log
            .requests()
            .filter(|row| self.times.share_of(row.times()) == 0.0);
        let succeeded =
            rows.filter(|row| !row.attributes.is_error() && same.covers(&self.context.values(row)));
        succeeded.map(|row| row.count).sum::<f64>() >= 2.0 * BURST.1 && self.share_of(&same) >= 0.3
    }

    fn on_their_own(&self, was_slow: bool) -> Option<Candidate<'a>> {
        let description = self.description();
        let (share, of_all) = (self.share_of(&description), self.share_of(&Description::default()));
        let is_ordinary = match self.has_client_left() {
            true => !was_slow,
            false => {
                ANSWERS.contains(&self.status) && self.code() != "NoSuchBucket" && !self.is_new()
            }
        };
        if !self.is_the_servers() && share < SHARE || is_ordinary && of_all < 0.25 {
            return None;
        }
        let among = if description.0.is_empty() { "all requests" } else { "those" };
        let claim = format!(
            "{} {} got {}, which is {} of {among} at the time.",
            count(self.count.round() as u64),
            description.in_words("requests"),
            self.name(),
            percent(share.min(1.0), 1.0)
        );
        let subject = description.subject().map_or_else(|| self.name(), str::to_owned);
        let mut found = self
            .new_finding(Cause::RequestErrors, subject, claim)
            .with(json!({ "status": self.status, "error": self.code() }));
        found.severity = match () {
            _ if is_ordinary => Severity::Info,
            _ if of_all >= 0.5 => Severity::Critical,
            _ => found.severity,
        };
        Some(found)
    }
}
