//! Text laid out in a given number of columns.

use borehole_model::text::{Escaped, fit};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

const GAP: &str = "  ";

pub struct Table {
    /// A heading that starts with `>` is that of a column of figures, which is never cut.
    pub headings: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new<const N: usize>(
        headings: [&'static str; N],
        rows: impl Iterator<Item = [String; N]>,
    ) -> Self {
        let inert = |row: [String; N]| row.map(|cell| Escaped(&cell).to_string()).into();
        Self { headings: headings.into(), rows: rows.map(inert).collect() }
    }

    /// Leaves out the column `kept` where it would only repeat the count before it.
    pub fn with_kept_if_sampled(mut self) -> Self {
        let column = self.headings.iter().position(|heading| *heading == ">kept");
        let repeats = |column: &usize| self.rows.iter().all(|row| row[*column] == row[column - 1]);
        if let Some(column) = column.filter(repeats) {
            self.remove_column(column);
        }
        self
    }

    pub fn with_column(
        mut self,
        heading: &'static str,
        cells: impl Iterator<Item = String>,
    ) -> Self {
        self.headings.push(heading);
        self.rows
            .iter_mut()
            .zip(cells)
            .for_each(|(row, cell)| row.push(Escaped(&cell).to_string()));
        self
    }

    pub fn remove_column(&mut self, column: usize) {
        self.headings.remove(column);
        self.rows.iter_mut().for_each(|row| _ = row.remove(column));
    }

    pub fn is_figure(&self, column: usize) -> bool {
        self.headings[column].starts_with('>')
    }

    pub fn heading_row(&self) -> Vec<String> {
        self.headings.iter().map(|heading| heading.trim_start_matches('>').into()).collect()
    }

    /// The headings, and then each row.
    pub fn lines(&self, columns: usize) -> Vec<String> {
        let headings = self.heading_row();
        let rows = || [&headings].into_iter().chain(&self.rows);
        let widest =
            |column: usize| rows().map(|row| row[column].width()).max().unwrap_or(0).min(columns);
        let mut widths: Vec<_> = (0..headings.len()).map(widest).collect();
        for _ in columns..widths.iter().sum::<usize>() + GAP.len() * (widths.len() - 1) {
            let texts = (0..widths.len()).filter(|column| !self.is_figure(*column));
            if let Some(column) = texts.max_by_key(|column| widths[*column]) {
                widths[column] = widths[column].saturating_sub(1);
            }
        }
        let cell = |(column, text): (usize, &String)| match self.is_figure(column) {
            true => format!("{}{text}", " ".repeat(widths[column].saturating_sub(text.width()))),
            false => pad(text, widths[column]),
        };
        let line =
            |row: &Vec<String>| row.iter().enumerate().map(cell).collect::<Vec<_>>().join(GAP);
        rows().map(|row| line(row).trim_end().to_owned()).collect()
    }
}

/// Exactly this wide.
pub fn pad(text: &str, columns: usize) -> String {
    let text = fit(text, columns);
    format!("{text}{}", " ".repeat(columns.saturating_sub(text.width())))
}

/// Breaks at spaces where it can, and loses nothing.
pub fn wrap(text: &str, columns: usize) -> Vec<String> {
    let (mut lines, mut line, mut used) = (Vec::new(), String::new(), 0);
    for word in Escaped(text).to_string().split_inclusive(' ') {
        let starts_line = used + word.trim_end().width() > columns && word.width() <= columns;
        for (index, character) in word.chars().enumerate() {
            let width = character.width().unwrap_or(0);
            if used > 0 && (index == 0 && starts_line || character != ' ' && used + width > columns)
            {
                lines.push(std::mem::take(&mut line).trim_end().to_owned());
                used = 0;
            }
            line.push(character);
            used += width;
        }
    }
    lines.push(line);
    lines
}

/// A bar that fills `share` of these columns, and shows even the smallest share.
pub fn bar(share: f64, columns: usize) -> String {
    let eighths = (share.clamp(0.0, 1.0) * 8.0 * columns as f64).ceil() as usize;
    "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(borehole_model::testing::seeded())]
        #[test]
        fn any_text_stays_inert_and_within_its_columns(text in "([a-z ]|[\\x00-\\x1f]|字|\u{9b}){0,200}", columns in 20..90usize) {
            let table = Table::new(["name", ">count"], [[text.clone(), "12".into()]].into_iter());
            let wrapped = wrap(&text, columns);
            let letters = |text: &str| text.replace(' ', "");
            prop_assert_eq!(letters(&wrapped.concat()), letters(&Escaped(&text).to_string()));
            prop_assert!(table.lines(columns)[1].ends_with("12"));
            for line in table.lines(columns).into_iter().chain(wrapped) {
                prop_assert!(line.trim_end().width() <= columns && !line.contains(char::is_control));
            }
        }
    }
}
