//! The views. Every name in them came from the wire, and goes through `inert` or a table.

use anyhow::Result;
use borehole_analysis::{
    analyze::{findings::Finding, groups::DriveFigures, overview::Entry, region::Region},
    present::{
        charts,
        markup::{self, inert, linked_table, table, time_spent},
        report,
        table::Table,
        tables,
    },
};
use borehole_model::{
    humanize::{date_time, duration, percent, period, size},
    live_finding::LiveFinding,
    time::{MINUTE, SECOND, Window},
    usage::{OTHERS, UsageBy, UsageRow},
};
use http::StatusCode;
use itertools::Itertools;
use maud::{DOCTYPE, Markup, html};

use super::{
    address::Address,
    data::{Analyzed, Data, MAX_ROWS},
};
use crate::config::ConfigError;

const VIEWS: [(&str, &str); 4] =
    [("", "Overview"), ("tenants", "Tenants"), ("drives", "Drives"), ("requests", "Requests")];
const RANGES: [&str; 6] = ["5m", "15m", "1h", "6h", "24h", "7d"];
const MAX_USAGE_ROWS: usize = 50;
const MAX_DRIVE_CHARTS: usize = 64;
const MAX_EARLIER_FINDINGS: usize = 20;

pub fn render(data: &mut Data, view: &str, query: &str) -> (StatusCode, String) {
    let parsed = serde_urlencoded::from_str::<Address>(query);
    let address = parsed.clone().unwrap_or_default();
    let body = match view {
        _ if parsed.is_err() => {
            Err(ConfigError("the address is damaged; start again from the overview".into()).into())
        }
        "" => overview(data, &address).map(Some),
        "tenants" => tenants(data, &address).map(Some),
        "drives" => drives(data, &address).map(Some),
        "requests" => requests(data, &address).map(Some),
        "show" => show(data, &address),
        _ => Ok(None),
    };
    let (status, body) = match body {
        Ok(Some(body)) => (StatusCode::OK, body),
        Ok(None) => (
            StatusCode::NOT_FOUND,
            html! { h1 { "Not found" } p { "No request, trace or view has that name." } },
        ),
        Err(error) => {
            let status = if error.is::<ConfigError>() {
                StatusCode::BAD_REQUEST
            } else {
                StatusCode::BAD_GATEWAY
            };
            (status, html! { h1 { "This cannot be shown" } p { (inert(&format!("{error:#}"))) } })
        }
    };
    (status, page(data, view, &address, body).into_string())
}

fn page(data: &Data, view: &str, address: &Address, body: Markup) -> Markup {
    let own = VIEWS.into_iter().find(|(path, _)| *path == view);
    let action = own.map_or("", |(path, _)| path);
    html! { (DOCTYPE) html lang="en" {
        head {
            meta charset="utf-8";
            meta name="viewport" content="width=device-width, initial-scale=1";
            title { "Borehole: " (own.map_or("Request", |(_, title)| title)) }
            link rel="icon" href="data:,";
            link rel="stylesheet" href="style.css";
            script src="heat-map.js" defer {}
        }
        body {
            header {
                strong { "Borehole" }
                nav { @for (path, title) in VIEWS { a href=(address.link(path, None)) aria-current=[(path == view).then_some("page")] { (title) } } }
                form.time action={ "./" (action) } {
                    @for range in RANGES.iter().filter(|_| data.is_history) { a href=(Address::since(range).link(action, address.q.clone().filter(|_| own.is_some()))) { (range) } }
                    input name="since" aria-label="Since" placeholder="since 02:50" value=[&address.since];
                    input name="until" aria-label="Until" placeholder="until now" value=[&address.until];
                    @if let Some(search) = address.q.as_ref().filter(|_| own.is_some()) { input type="hidden" name="q" value=(search); }
                    button { "Go" }
                }
            }
            main { (body) }
            footer { small { (inert(&data.name)) } }
        }
    } }
}

fn warnings(all: &[String]) -> Markup {
    html! { @for warning in all { p.notice { (inert(warning)) } } }
}

fn example_link(address: &Address, trace_id: Option<&String>) -> Markup {
    html! { @if let Some(id) = trace_id { p { a href=(address.link("show", Some(id.clone()))) { "Open an example request" } } } }
}

fn entries(address: &Address, entries: &[Entry]) -> Markup {
    linked_table(&tables::slowest(entries), 1, |row| {
        Some(address.link("show", Some(entries[row].trace_id.clone())))
    })
}

fn overview(data: &mut Data, address: &Address) -> Result<Markup> {
    let analyzed = data.analyze(address)?;
    let Analyzed { analysis, overview } = &*analyzed;
    let earlier = data
        .history()?
        .map(|history| history.findings(Window::ALL))
        .transpose()?
        .unwrap_or_default();
    if analysis.is_empty() {
        return Ok(
            html! { h1 { "Nothing was recorded in this time" } (warnings(&overview.warnings)) (live_findings(&earlier)) },
        );
    }
    let heat_map = analysis.heat_map();
    Ok(html! {
        (markup::opening(overview, |_, finding| example_link(address, finding.evidence.example_trace_id.as_ref())))
        h2 #heat-map { "Latency " small { "Drag over a region to explain it." } }
        (charts::heat_map(&heat_map))
        @if let Some(region) = address.region() { (explanation(&analyzed, address, &region)) }
        (charts::request_rates(&heat_map))
        (live_findings(&earlier))
        h2 { "Operations" }
        (linked_table(&tables::groups("operation", &overview.operations), 0, |row| {
            Some(address.link("requests", Some(exactly("operation", &overview.operations[row].name)?)))
        }))
        h2 { "Slowest" }
        (entries(address, &overview.slowest))
        h2 { "What was read" }
        ul { @for fact in report::facts(overview) { li { (inert(&fact)) } } }
    })
}

fn explanation(
    Analyzed { analysis, overview }: &Analyzed,
    address: &Address,
    region: &Region,
) -> Markup {
    let (found, window) = (analysis.explain(region), region.window);
    let is_then =
        |finding: &&Finding| window.overlaps([finding.start_unix_ns, finding.end_unix_ns]);
    let shared = found.shared.iter().map(|it| {
        [it.field.into(), it.value.clone(), percent(it.inside, 1.0), percent(it.outside, 1.0)]
    });
    let least =
        Some(*region.latency.start() / 1000).filter(|it| *it > 0).map(|it| format!("min:{it}us"));
    html! { section #region {
        h3 { "From " (date_time(window.since)) ", for " (period(window.length())) }
        p { (inert(&found.sentence)) }
        @for finding in overview.findings.iter().filter(is_then) {
            p { strong { "At that time: " (report::title(finding)) ". " } (inert(finding.claim())) }
        }
        .plots {
            @if !found.shared.is_empty() { (table(&Table::new(["most have", "", ">in the region", ">outside"], shared))) }
            (time_spent(&found.time_spent))
        }
        @if !found.slowest.is_empty() { (entries(address, &found.slowest)) }
        nav {
            a href=(Address::of_window(window.widened(10 * SECOND)).link("", None)) { "Zoom in" }
            a href=(Address::of_window(window).link("requests", least)) { "List its requests" }
            a href=(address.link("", None)) { "Close" }
        }
    } }
}

fn live_findings(all: &[LiveFinding]) -> Markup {
    let all = &all[..all.len().min(MAX_EARLIER_FINDINGS)];
    let rows = all.iter().map(|it| {
        let length = period(it.end_unix_ns.saturating_sub(it.start_unix_ns));
        let state = if it.resolved { "resolved" } else { "open" };
        [
            date_time(it.start_unix_ns),
            length,
            it.cause.clone(),
            it.subject.clone(),
            it.severity.clone(),
            state.into(),
        ]
    });
    let link = |row: usize| {
        let [since, until] = all[row].times();
        Some(Address::of_window(Window { since, until }.widened(MINUTE)).link("", None))
    };
    html! { @if !all.is_empty() {
        h2 { "Alerts in the whole history" }
        (linked_table(&Table::new(["since", ">for", "cause", "subject", "severity", "state"], rows), 0, link))
    } }
}

/// A search for just this name. Quotes cannot be searched for.
fn exactly(field: &str, name: &str) -> Option<String> {
    (!name.is_empty() && name != OTHERS && !name.contains(['"', '\'']))
        .then(|| format!("{field}:=\"{name}\""))
}

fn tenants(data: &mut Data, address: &Address) -> Result<Markup> {
    let overview = &data.analyze(address)?.overview;
    let section = |rows: &[UsageRow]| {
        let (by, mut table) = (rows[0].by, tables::usage(rows, &[rows[0].by], MAX_USAGE_ROWS));
        let whole: u64 = rows.iter().map(|row| row.usage.drive_ns).sum();
        table.remove_column(0);
        table.headings[0] = by.name();
        let shares = rows.iter().map(|row| percent(row.usage.drive_ns as f64, whole as f64));
        let table = table.with_column(">share of drive time", shares);
        let link = |row: usize| match by {
            UsageBy::Job => None,
            UsageBy::Prefix => exactly("", &rows[row].name).map(|it| it[2..].into()),
            _ => exactly(by.name(), &rows[row].name),
        };
        html! { h2 { "By " (by.name()) } (linked_table(&table, 0, |row| Some(address.link("requests", Some(link(row)?))))) }
    };
    Ok(html! {
        h1 { "Who loads the servers" }
        p { (tables::extent(overview)) ". " (tables::USAGE_TITLE[usize::from(overview.has_exact_totals)]) "." }
        @for rows in overview.usage.chunk_by(|a, b| a.by == b.by) { (section(rows)) }
        (warnings(&overview.warnings))
    })
}

fn drives(data: &mut Data, address: &Address) -> Result<Markup> {
    let Analyzed { analysis, overview } = &*data.analyze(address)?;
    let heat_map = analysis.heat_map();
    let charted: Vec<_> =
        overview.drives.iter().take(MAX_DRIVE_CHARTS).map(|drive| drive.id).collect();
    let mut all = overview.drives.clone();
    all.sort_by(|a, b| (&a.node, &a.name).cmp(&(&b.node, &b.name)));
    let figures = |drives: &[DriveFigures]| {
        let findings = |drive: &DriveFigures| {
            overview
                .findings
                .iter()
                .filter(|it| it.subject == drive.name)
                .map(report::title)
                .join(", ")
        };
        let free = drives.iter().map(|it| it.free_bytes.map_or("-".into(), size));
        tables::drives(drives)
            .with_column(">free", free)
            .with_column("finding", drives.iter().map(findings))
    };
    Ok(html! {
        h1 { "Drives by node" }
        p { (tables::extent(overview)) ". The calls are estimated from the sampled traces." }
        @for drives in all.chunk_by(|a, b| a.node == b.node) {
            h2 { (inert(&drives[0].node)) }
            (table(&figures(drives)))
            @for drive in drives.iter().filter(|it| charted.contains(&it.id)).unique_by(|it| &it.device) {
                @let latencies = analysis.device_latencies(drive.id, heat_map.column_ns);
                @if !latencies.is_empty() {
                    @let title = format!("The mean time of an operation on {}.", analysis.drive_and_device(drive.id));
                    (charts::lines(&inert(&title), heat_map.window, &[latencies], |time| duration(time as u64)))
                }
            }
        }
        (warnings(&overview.warnings))
    })
}

fn requests(data: &mut Data, address: &Address) -> Result<Markup> {
    let search = address.q.as_deref().unwrap_or_default().trim();
    let (rows, lacking) = data.search(address, search)?;
    let link = |row: usize| {
        let id =
            [&rows[row].request_id, &rows[row].trace_id].into_iter().find(|id| !id.is_empty())?;
        Some(address.link("show", Some(id.to_string())))
    };
    let could_be_an_id =
        search.len() >= 8 && search.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-');
    Ok(html! {
        form.search action="./requests" {
            input name="q" aria-label="Search" value=(search) autofocus
                placeholder="an id, words, operation: bucket: user: tenant: client: node: status:403 min:500ms is:error";
            @for (name, typed) in [("since", &address.since), ("until", &address.until)] {
                @if let Some(typed) = typed { input type="hidden" name=(name) value=(typed); }
            }
            button { "Search" }
        }
        (warnings(&lacking))
        @if rows.is_empty() {
            p { "No request of this time matches. "
                @if could_be_an_id { a href=(address.link("show", Some(search.into()))) { "Look for this id at any time." } }
            }
        } @else {
            p { @if rows.len() == MAX_ROWS { "These are the latest " (MAX_ROWS) ". " } "A * marks a request whose trace was kept." }
            (linked_table(&tables::requests(&rows), 0, link))
        }
    })
}

fn show(data: &mut Data, address: &Address) -> Result<Option<Markup>> {
    let id = address.q.as_deref().unwrap_or_default().trim();
    Ok(data.find(address, id)?.map(|found| {
        html! {
            h1 { (inert(found.rows.first().map_or("Trace", |row| &row.operation))) " " small { (inert(id)) } }
            @for row in &found.rows {
                dl.request { @for (name, value) in tables::request_facts(row) { dt { (name) } dd { (inert(&value)) } } }
            }
            @for finding in &found.findings { (markup::finding(finding, html! {})) }
            (live_findings(&found.live_findings))
            h2 { "Waterfall" }
            @match &found.waterfall {
                Some(waterfall) => (markup::waterfall(waterfall, true)),
                None => p { (found.lack_of_trace()) },
            }
        }
    }))
}
