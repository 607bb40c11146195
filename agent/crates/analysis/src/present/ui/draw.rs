//! Puts a page on the screen, between the tabs and the keys.

use borehole_model::text::{Escaped, fit};
use ratatui::{
    Frame,
    style::{Color, Style},
    text::{Line, Span},
    widgets::Paragraph,
};

use super::{
    pages::{self, Tone},
    state::{State, Tab},
};
use crate::{analyze::filter, present::table::pad};

const MIN_SIZE: (usize, usize) = (40, 10);

pub fn draw(frame: &mut Frame, state: &mut State, in_colour: bool) {
    let area = frame.area();
    let (columns, height) = (usize::from(area.width), usize::from(area.height));
    if columns < MIN_SIZE.0 || height < MIN_SIZE.1 {
        return frame.render_widget(Paragraph::new("Too small; q quits"), area);
    }
    let coloured = |colour| if in_colour { Style::new().fg(colour) } else { Style::new() };
    let mut page = pages::page(state, columns - 1);
    let last = page.rows.len().saturating_sub(1);
    if state.cursor().selected > last {
        state.cursor().selected = last;
        page = pages::page(state, columns - 1);
    }

    // The tabs and a rule above, and the status and the keys below.
    let room = height - 4 - page.heading.len();
    let (rows, detail) =
        (page.rows.len().max(1), page.detail.len() + usize::from(!page.detail.is_empty()));
    let least = if page.detail_leads { room / 4 } else { room * 3 / 5 };
    let shown = rows.min(least.max(room.saturating_sub(detail)).max(1));
    let cursor = state.cursor();
    cursor.page = shown;
    cursor.first_shown = cursor
        .first_shown
        .clamp((cursor.selected + 1).saturating_sub(shown), cursor.selected)
        .min(rows - shown);
    let cursor = *cursor;

    let rule = || Line::styled("─".repeat(columns), coloured(Color::DarkGray));
    let mut lines = vec![tabs(state, coloured(Color::Cyan)), rule()];
    lines.extend(
        page.heading.iter().map(|line| Line::styled(format!(" {line}"), Style::new().bold())),
    );
    for (index, (text, tone)) in page.rows.iter().enumerate().skip(cursor.first_shown).take(shown) {
        let style = match tone {
            Tone::Plain => Style::new(),
            Tone::Critical => coloured(Color::Yellow),
            Tone::Failed => coloured(Color::Red),
        };
        lines.push(match index == cursor.selected {
            true => Line::from_iter([
                Span::styled(">", style.reversed()),
                Span::styled(text.as_str(), style.bold()),
            ]),
            false => Line::styled(format!(" {text}"), style),
        });
    }
    lines.extend((detail > 0).then(rule));
    lines.extend(page.detail.iter().map(|line| Line::raw(format!(" {line}"))));
    lines.resize(height - 2, Line::default());

    let position = format!(" {}/{} ", (cursor.selected + 1).min(page.rows.len()), page.rows.len());
    let status = pad(&Escaped(&status(state)).to_string(), columns.saturating_sub(position.len()));
    lines.push(Line::styled(
        status + &position,
        coloured(if state.mistake.is_some() { Color::Red } else { Color::Cyan }),
    ));
    let keys = match &state.typing {
        Some(_) => state.mistake.as_deref().unwrap_or(filter::HELP).to_owned(),
        None => format!("q quit  Tab views  ↑↓ move  / search  Esc back  {}", page.keys),
    };
    lines.push(Line::styled(pad(&keys, columns), Style::new().reversed()));
    frame.render_widget(Paragraph::new(lines), area);
}

fn tabs(state: &State, style: Style) -> Line<'static> {
    let tab = |tab: &Tab| {
        let name = ["Findings", "Operations", "Breakdown", "Timeline", "Slowest", "Changes"]
            [*tab as usize];
        match (*tab as usize + 1, *tab == state.tab) {
            (number, true) => Span::styled(format!("[{number} {name}]"), style.bold()),
            (number, false) => Span::raw(format!(" {number} {name} ")),
        }
    };
    state.tabs().iter().map(tab).collect()
}

fn status(state: &State) -> String {
    let filters: Vec<_> = state.filters.iter().map(|(words, ..)| fit(words, 60)).collect();
    match (&state.typing, state.overview.warnings.len()) {
        (Some(typed), _) => format!("/{typed}▏"),
        _ if state.is_stale && !filters.is_empty() => "searching…".into(),
        _ if !filters.is_empty() => {
            format!("{} match {}", state.view.matches, filters.join(" "))
        }
        (None, 0) => crate::present::tables::extent(state.overview),
        _ => format!("warning: {}", state.overview.warnings[0]),
    }
}
