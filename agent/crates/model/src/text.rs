//! Text that crosses the agent's edge: what people type, and what the wire may hold.

use std::fmt::{self, Write};

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// A typed value without the spaces, byte-order mark and quotes around it.
pub fn unquote(typed: &str) -> &str {
    let blank = |c: char| c.is_whitespace() || c == '\u{feff}';
    let typed = typed.trim_matches(blank);
    [('"', '"'), ('\'', '\''), ('“', '”')]
        .into_iter()
        .find_map(|(open, close)| typed.strip_prefix(open)?.strip_suffix(close))
        .filter(|inner| !inner.contains(['"', '\'']))
        .map_or(typed, |inner| inner.trim_matches(blank))
}

/// The items of a typed, comma-separated list.
pub fn items(typed: &str) -> impl Iterator<Item = &str> {
    unquote(typed).split(',').map(unquote).filter(|item| !item.is_empty())
}

/// A name in lower case, without the spaces, hyphens and underscores that people vary.
pub fn fold(name: &str) -> String {
    let kept = unquote(name).chars().filter(|c| !c.is_whitespace() && !matches!(c, '-' | '_'));
    kept.map(|c| c.to_ascii_lowercase()).collect()
}

/// A typed `on` or `off`, in any of their usual spellings.
pub fn switch(typed: &str) -> Result<bool, &'static str> {
    match fold(typed).as_str() {
        "on" | "true" | "yes" | "1" | "enable" | "enabled" => Ok(true),
        "off" | "false" | "no" | "0" | "disable" | "disabled" => Ok(false),
        _ => Err("use on or off"),
    }
}

/// A typed length of time, such as `500ms` or `1.5 M`.
pub fn duration(typed: &str) -> Result<std::time::Duration, &'static str> {
    // In lower case, since to the parser `M` is a month.
    let length = humantime::parse_duration(&unquote(typed).to_lowercase()).ok();
    let sane = length.filter(|length| !length.is_zero() && length.as_secs() <= 366 * 86_400);
    sane.ok_or("give a time of up to a year with its unit, such as 500ms, 30s or 5m")
}

/// A typed limit on a file's size, such as `100MB`, `1.5 gib` or `off`. `100M` is binary.
pub fn size(typed: &str) -> Result<u64, &'static str> {
    const FORM: &str = "give a size of at least 4KiB, such as 100MB or 2GiB; or off";
    let typed = unquote(typed).to_lowercase();
    // To the parser, `M` is a million.
    let binary = if typed.ends_with(['k', 'm', 'g', 't']) { "i" } else { "" };
    let bytes = format!("{typed}{binary}").parse().map(|size: bytesize::ByteSize| size.as_u64());
    if typed == "off" {
        Ok(u64::MAX)
    } else {
        bytes.ok().filter(|bytes| *bytes >= 4096).ok_or(FORM)
    }
}

/// Cuts text to this many columns of a terminal, and says so with an ellipsis.
pub fn fit(text: &str, columns: usize) -> String {
    if text.width() <= columns {
        return text.into();
    }
    let mut used = 1;
    let kept = text.chars().take_while(|c| {
        used += c.width().unwrap_or(0);
        used <= columns
    });
    kept.chain((columns > 0).then_some('…')).collect()
}

/// Bytes from the wire as text of at most about `limit` bytes.
pub fn bounded(bytes: &[u8], limit: usize) -> String {
    String::from_utf8_lossy(&bytes[..bytes.len().min(limit)]).into_owned()
}

/// Shows untrusted text so that it cannot drive a terminal or forge a line.
pub struct Escaped<'a>(pub &'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| {
            if drives_a_terminal(c) {
                write!(out, "{}", c.escape_default())
            } else {
                out.write_char(c)
            }
        })
    }
}

fn drives_a_terminal(c: char) -> bool {
    let reorders = matches!(c, '\u{200e}' | '\u{200f}' | '\u{61c}')
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    c.is_control() || reorders
}

/// The same JSON, with escapes for the characters that JSON allows and a terminal would obey.
pub fn escape_json(json: &str) -> String {
    json.chars().fold(String::with_capacity(json.len()), |mut text, c| {
        match c != '\n' && drives_a_terminal(c) {
            true => text += &format!("\\u{:04x}", c as u32),
            false => text.push(c),
        }
        text
    })
}

/// An error and its causes on one line.
pub fn with_causes(error: &dyn std::error::Error) -> String {
    let mut line = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_read_the_same_however_they_are_quoted() {
        for typed in ["a,b", " a , b ,", "\u{feff}\"a,b\"\r\n", "\"a\", \"b\"", "'a','b'", "“a,b”"]
        {
            assert_eq!(items(typed).collect::<Vec<_>>(), ["a", "b"], "{typed:?}");
        }
    }

    #[test]
    fn sizes_read_as_people_type_them() {
        let typed = ["5000", "100MB", "\" 1.5 gib\"", "8k", "64Mi", "OFF"];
        assert_eq!(typed.map(size), [5000, 100_000_000, 3 << 29, 8192, 64 << 20, u64::MAX].map(Ok));
        assert!(
            ["", "10", "-5MB", "MB", "1,5GB", "5 parsecs", "9é"]
                .map(size)
                .iter()
                .all(Result::is_err)
        );
    }

    #[test]
    fn escape_sequences_and_line_breaks_stay_text() {
        let shown = Escaped("é\x1b[2J\n\u{9b}\u{202e}").to_string();
        assert_eq!(shown, r"é\u{1b}[2J\n\u{9b}\u{202e}");
    }
}
