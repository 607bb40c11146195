//! A frame of `top`, as lines.

use std::cmp::Reverse;

use borehole_analysis::present::{table::Table, tables};
use borehole_model::{
    humanize::{count, counted, duration, size},
    text::fit,
    usage::{UsageBy, UsageRow},
};

use super::frame::{Call, Callee, Frame, Request, State, Summary};
use crate::metrics::RateSummary;

/// Of each kind of name, while all kinds are shown.
const USAGE_ROWS: usize = 3;

/// The order of the usage and of the rates. What is in flight always has the oldest first.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Sort {
    /// The drives' time, and the time of operations
    #[value(alias = "drive")]
    Time,
    Requests,
    Bytes,
    Errors,
    Name,
}

impl Sort {
    const ALL: [Self; 5] = [Self::Time, Self::Requests, Self::Bytes, Self::Errors, Self::Name];

    fn name(self) -> &'static str {
        ["time", "requests", "bytes", "errors", "name"][self as usize]
    }
}

#[derive(Clone, Copy)]
pub struct View {
    pub sort: Sort,
    /// Without this, the first few of every kind are shown.
    pub by: Option<UsageBy>,
}

fn object(request: &Summary) -> String {
    [&request.bucket, &request.key].into_iter().flatten().cloned().collect::<Vec<_>>().join("/")
}

fn waits_for(request: &Request) -> String {
    let callee = |Callee { node, drive, .. }: &Callee| match drive {
        Some(drive) => format!("{node}, drive {drive}"),
        None => node.clone(),
    };
    let state = match (request.state, &request.call, &request.same_key[..]) {
        (_, Some(call), _) => {
            return format!("{} {}", call.name, call.path.as_deref().unwrap_or_default());
        }
        _ if waits_for_a_node(request) => {
            return format!(
                "waiting for {}",
                request.waiting_for.iter().map(callee).collect::<Vec<_>>().join("; ")
            );
        }
        (State::SameKey, _, [oldest, rest @ ..]) => {
            let more = if rest.is_empty() { String::new() } else { format!(" +{}", rest.len()) };
            return format!("behind {}{more}", oldest.operation);
        }
        (State::Unread, ..) => "unread",
        (State::Receiving, ..) => "receiving",
        (State::Sending, ..) => "sending",
        _ => "working",
    };
    format!("{state}, silent {}", duration(request.silent_ns))
}

/// A transfer's streams to the other nodes are also open while its client is silent.
fn waits_for_a_node(request: &Request) -> bool {
    let is_transfer = matches!(request.state, State::Receiving | State::Sending);
    request.waiting_for.iter().any(|callee| !is_transfer || callee.drive.is_some())
}

fn call_row(call: &Call) -> [String; 5] {
    let age = format!("{}{}", if call.began_earlier { "over " } else { "" }, duration(call.age_ns));
    [
        age,
        call.node.clone(),
        call.name.clone(),
        call.path.clone().unwrap_or_default(),
        call.kernel_function.clone().unwrap_or_default(),
    ]
}

fn rate_summaries(place: &'static str, rate_summaries: &[RateSummary]) -> Table {
    let row = |it: &RateSummary| {
        let p99 = it.p99_below_ns.map_or("-".into(), duration);
        [
            it.place.clone(),
            it.operation.clone(),
            format!("{:.1}", it.per_second),
            duration(it.mean_ns),
            p99,
        ]
    };
    Table::new(
        [place, "operation", ">a second", ">mean", ">p99 below"],
        rate_summaries.iter().map(row),
    )
}

impl View {
    pub fn next_sort(&mut self) {
        self.sort = Sort::ALL[(self.sort as usize + 1) % Sort::ALL.len()];
    }

    pub fn next_kind(&mut self) {
        self.by = UsageBy::ALL.get(self.by.map_or(0, |by| by as usize + 1)).copied();
    }

    pub fn sort(self, frame: &mut Frame) {
        let figure = |UsageRow { usage, .. }: &UsageRow| match self.sort {
            Sort::Time => (usage.drive_ns, usage.requests),
            Sort::Requests => (usage.requests, 0),
            Sort::Bytes => (usage.bytes(), 0),
            Sort::Errors => (usage.errors, 0),
            Sort::Name => (0, 0),
        };
        frame.usage.sort_by_cached_key(|row| (row.by, Reverse(figure(row)), row.name.clone()));
        for rates in [&mut frame.operations, &mut frame.drives] {
            match self.sort {
                Sort::Name => {
                    rates.sort_by_cached_key(|it| (it.place.clone(), it.operation.clone()))
                }
                Sort::Requests => rates.sort_by_key(|it| Reverse(it.count)),
                _ => rates.sort_by_key(|it| Reverse(it.total_ns())),
            }
        }
    }

    fn tables(self, frame: &Frame) -> Vec<Table> {
        let request = |it: &Request| {
            let own = &it.summary;
            let client = own.client.clone().unwrap_or_default();
            [
                duration(own.age_ns),
                own.node.clone(),
                own.operation.clone(),
                object(own),
                client,
                waits_for(it),
            ]
        };
        let blocks = frame.blocks.iter().map(|it| {
            [
                duration(it.age_ns),
                it.node.clone(),
                it.name.clone(),
                it.device.clone(),
                size(it.bytes.into()),
            ]
        });
        let mut tables = vec![
            Table::new(
                [">age", "node", "request", "object", "client", "now"],
                frame.requests.iter().map(request),
            ),
            Table::new(
                [">age", "node", "file call", "path", "in the kernel"],
                frame.calls.iter().map(call_row),
            ),
            Table::new([">age", "node", "block I/O", "device", ">size"], blocks),
        ];
        tables
            .iter_mut()
            .filter(|_| frame.nodes.len() < 2)
            .for_each(|table| table.remove_column(1));
        tables.extend([
            rate_summaries("service", &frame.operations),
            rate_summaries("drive", &frame.drives),
            match self.by {
                Some(by) => tables::usage(&frame.usage, &[by], usize::MAX),
                None => tables::usage(&frame.usage, &UsageBy::ALL, USAGE_ROWS),
            },
        ]);
        tables.retain(|table| !table.rows.is_empty());
        tables
    }

    /// The keys of the screen, and what they have chosen.
    pub fn keys(self) -> String {
        let by = self.by.map_or("all", UsageBy::name);
        format!("q quit  s sort ({})  u usage by ({by})  ~ marks an estimate", self.sort.name())
    }

    /// Each table gets an even share of the rows, and what it does not need goes to the others.
    pub fn lines(self, frame: &Frame, columns: usize, rows: usize) -> Vec<String> {
        let tables = self.tables(frame);
        let height =
            |share: usize| 1 + tables.iter().map(|it| 2 + it.rows.len().min(share)).sum::<usize>();
        let share = (1..=rows).take_while(|share| height(*share) <= rows).last().unwrap_or(1);
        let lost = frame
            .losses
            .iter()
            .filter(|it| *it.1 > 0)
            .map(|(name, number)| format!("; lost {name}={number}"));
        let nodes = (frame.nodes.len() > 1).then(|| format!(" on {} nodes", frame.nodes.len()));
        let heading = format!(
            "{}Z  in flight{}: {}, {}, {} block I/O; usage in the last {:.1} s{}",
            frame.time.get(11..19).unwrap_or_default(),
            nodes.unwrap_or_default(),
            counted(frame.request_count as u64, "request"),
            counted(frame.calls.len() as u64, "file call"),
            count(frame.blocks.len() as u64),
            frame.period_ns as f64 / 1e9,
            lost.collect::<String>()
        );
        let mut lines = vec![fit(&heading, columns).to_string()];
        for mut table in tables {
            table.rows.truncate(share);
            lines.extend([String::new()].into_iter().chain(table.lines(columns)));
        }
        lines
    }
}
