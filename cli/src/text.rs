//! Formats numbers, warnings and untrusted text for a terminal.

use ratatui_core::text::Span;
use std::time::Duration;

/// Prints a line on standard error in one write. Unlike `eprintln!`, it ignores a failure.
macro_rules! warning {
    ($($text:tt)*) => {{
        let line = format!("bnxt-re: {}\n", format_args!($($text)*));
        let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
    }};
}
pub(crate) use warning;

/// Escapes control characters, and those that change the direction of text.
pub fn escape_controls(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders = matches!(
            character,
            '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
        );
        match character.is_control() || reorders {
            true => shown.extend(character.escape_default()),
            false => shown.push(character),
        }
    }
    shown
}

/// The columns that the text fills.
pub fn width(text: &str) -> usize {
    Span::raw(text).width()
}

/// Breaks a sentence at spaces. A word that is too wide gets a line of its own.
pub fn wrap(text: &str, columns: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if width(line) + 1 + width(word) <= columns => line.extend([" ", word]),
            _ => lines.push(word.into()),
        }
    }
    lines
}

/// "1 QP", or "2 QPs".
pub fn count(number: usize, noun: &str) -> String {
    let ending = match number {
        1 => "",
        _ if noun.ends_with('s') => "es",
        _ => "s",
    };
    format!("{number} {noun}{ending}")
}

/// A rate in at most five columns, or a dash if it is unknown.
pub fn rate(per_second: Option<f64>) -> String {
    let Some(mut value) = per_second else { return "-".into() };
    let mut units = ["", "k", "M", "G", "T"].into_iter().peekable();
    while value >= 999.5 && units.len() > 1 {
        value /= 1000.0;
        units.next();
    }
    let decimals = usize::from(value != 0.0 && value < 99.95);
    format!("{value:.decimals$}{}", units.peek().unwrap_or(&""))
}

/// A time in its largest sensible unit.
pub fn duration(time: Duration) -> String {
    match time.as_secs() {
        0 => format!("{:.1} s", time.as_secs_f64()),
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds => format!("{} h", seconds / 3600),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_are_spelt_out_and_other_text_is_kept() {
        assert_eq!(
            escape_controls("é日 \x1b[2J\n\u{9b}\u{202e}\x7f"),
            r"é日 \u{1b}[2J\n\u{9b}\u{202e}\u{7f}"
        );
    }

    #[test]
    fn rates_fit_five_columns() {
        let shown = [0.0, 0.5, 99.96, 999.6, 12_345.0, 39e6, 420e9].map(|value| rate(Some(value)));
        assert_eq!(shown, ["0", "0.5", "100", "1.0k", "12.3k", "39.0M", "420G"]);
    }

    #[test]
    fn lines_break_by_columns() {
        assert_eq!(wrap("日本 a bb toolong c", 6), ["日本 a", "bb", "toolong", "c"]);
    }
}
