//! `top`: what is in flight now, from the running agents or from probes of its own.

use std::{
    collections::BTreeMap,
    io::{IsTerminal, Write, stdin, stdout},
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use borehole_model::{text, usage::UsageBy};
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event, KeyCode, KeyModifiers},
    text::Text,
};

use super::{
    arguments::{Capture, Limit, TopCapture},
    captures::{Captures, request_for},
    scope_flags::AgentFlags,
};
use crate::{
    config::{Target, local_target},
    daemon::{
        agent::Agent,
        in_flight::FrameTimer,
        trace::{self, Plan},
    },
    signals,
    tap::CaptureRequest,
    top::{Frame, Sort, View},
};

/// When the output is not a terminal.
const COLUMNS: usize = 160;
const ROWS: usize = 100;
/// How long a frame waits for the last node's part.
const LATENESS: Duration = Duration::from_millis(900);

#[derive(clap::Args)]
#[group(id = "top")]
pub struct Arguments {
    #[command(flatten)]
    pub limit: Limit,
    /// Show a frame this often; the rates and the usage cover the same period
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = interval)]
    pub interval: Duration,
    /// Print one frame, and stop
    #[arg(long)]
    once: bool,
    /// Print each frame as a line of JSON
    #[arg(long)]
    json: bool,
    /// Sort the usage and the rates by this
    #[arg(long, value_name = "COLUMN", default_value = "time", ignore_case = true)]
    sort: Sort,
    /// Show all usage by tenant, user, bucket, prefix, client or job [default: the first three of each]
    #[arg(long, value_name = "KIND")]
    by: Option<UsageBy>,
    #[command(flatten)]
    agents: AgentFlags,
    #[command(flatten)]
    capture: TopCapture,
}

fn interval(typed: &str) -> Result<Duration, &'static str> {
    Some(text::duration(typed)?).filter(|time| time.as_secs() >= 1).ok_or("give at least 1s")
}

pub fn run(
    Arguments { limit, interval, once, json, sort, by, agents, capture }: Arguments,
) -> Result<()> {
    let capture = Capture::from(capture);
    let (target, shown) = local_target(capture.entries())?;
    let is_interactive = !(once || json) && stdin().is_terminal() && stdout().is_terminal();
    let mut output = Output { view: View { sort, by }, once, json, is_interactive, screen: None };
    let request = CaptureRequest {
        frame_period_ms: Some(interval.as_millis() as u64),
        ..request_for(&target, &shown)
    };
    if let Some(captures) = Captures::of_running_agents(&capture, &agents, request)? {
        return follow_agents(captures, limit.duration, &mut output);
    }
    let (name, mut timer) = (target.name.clone(), None);
    let mut look = |agent: &mut Agent| {
        let frame =
            timer.get_or_insert_with(|| FrameTimer::start(interval)).next_frame(agent, &name);
        output.step(Vec::from_iter(frame))
    };
    let plan = Plan { look: Some(&mut look), ..limit.plan() };
    trace::run(capture.options(), vec![Target { is_top: true, ..target }], plan).map(drop)
}

fn follow_agents(
    mut captures: Captures,
    duration: Option<Duration>,
    output: &mut Output,
) -> Result<()> {
    let stop = signals::stop_or_hangup()?;
    let (mut parts, mut first) = (BTreeMap::new(), None::<Instant>);
    while !(stop.load(Relaxed) || captures.left(duration) == Some(Duration::ZERO)) {
        ensure!(!captures.is_over(), "no agent is left to ask");
        if let Some((agent, chunk)) = captures.next().filter(|(_, chunk)| !chunk.data.is_empty()) {
            let frame = serde_json::from_slice(&chunk.data).with_context(|| {
                format!(
                    "the agent at {agent} runs another version of borehole; upgrade the older one"
                )
            })?;
            parts.insert(agent, frame);
            first.get_or_insert_with(Instant::now);
        }
        let is_due = first
            .take_if(|first| parts.len() >= captures.agents || first.elapsed() >= LATENESS)
            .is_some();
        let due = if is_due { std::mem::take(&mut parts) } else { BTreeMap::new() };
        if captures.has_started() && !output.step(due.into_values().collect())? {
            break;
        }
    }
    Ok(())
}

struct Output {
    view: View,
    once: bool,
    json: bool,
    is_interactive: bool,
    screen: Option<Screen>,
}

impl Output {
    /// Takes the nodes' parts of a new frame, if there is one. Returns whether to go on.
    fn step(&mut self, parts: Vec<Frame>) -> Result<bool> {
        let frame = (!parts.is_empty()).then(|| Frame::merge(parts));
        if self.is_interactive {
            let screen = match &mut self.screen {
                Some(screen) => screen,
                none => none.insert(Screen::open()?),
            };
            return screen.step(frame, &mut self.view);
        }
        let Some(mut frame) = frame else { return Ok(true) };
        self.view.sort(&mut frame);
        let text = match self.json {
            true => text::escape_json(&serde_json::to_string(&frame)?),
            false => self.view.lines(&frame, COLUMNS, ROWS).join("\n") + "\n",
        };
        Ok(writeln!(stdout(), "{text}").is_ok() && !self.once)
    }
}

/// Leaves the terminal as it was.
struct Screen {
    terminal: DefaultTerminal,
    frame: Option<Frame>,
}

impl Screen {
    fn open() -> Result<Self> {
        let terminal = ratatui::try_init().context("cannot use this terminal; try --once")?;
        let mut screen = Self { terminal, frame: None };
        screen
            .terminal
            .draw(|it| it.render_widget(Text::from("Measuring. q quits."), it.area()))?;
        Ok(screen)
    }

    /// Takes the keys, and draws what has changed. Returns whether to go on.
    fn step(&mut self, new: Option<Frame>, view: &mut View) -> Result<bool> {
        let mut has_changed = new.is_some();
        self.frame = new.or(self.frame.take());
        while event::poll(Duration::ZERO)? {
            let Event::Key(key) = event::read()? else { continue };
            match key.code {
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(false),
                KeyCode::Char('q') | KeyCode::Esc => return Ok(false),
                KeyCode::Char('s') => view.next_sort(),
                KeyCode::Char('u') => view.next_kind(),
                _ => continue,
            }
            has_changed = true;
        }
        if let Some(frame) = self.frame.as_mut().filter(|_| has_changed) {
            view.sort(frame);
            // A line of the log may have moved what is there.
            self.terminal.clear()?;
            self.terminal.draw(|screen| {
                let (area, rows) =
                    (screen.area(), usize::from(screen.area().height).saturating_sub(1));
                let mut lines = view.lines(frame, area.width.into(), rows);
                lines.resize(rows, String::new());
                screen.render_widget(Text::from_iter(lines.into_iter().chain([view.keys()])), area);
            })?;
        }
        Ok(true)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        ratatui::restore();
    }
}
