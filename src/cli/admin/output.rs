//! The terminal: tables, JSON, notes and questions. Text from the server is escaped here.

use std::io::{self, IsTerminal, Write};

use a2ad::BoxError;
use serde::Serialize;

/// A longer cell does not widen its column for the other rows.
const WIDEST_COLUMN: usize = 48;

/// Whether a terminal would act on the character, or reorder the text around it.
fn is_control(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The text on one line, with its control characters spelled out, as in `\n` and `\u{1b}`.
pub(super) fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match is_control(character) {
            true => escaped.extend(character.escape_default()),
            false => escaped.push(character),
        }
    }
    escaped
}

/// Escaped text whose lines after the first are indented, so that none can pass for ours.
pub(super) fn indented(text: &str, indent: usize) -> String {
    let lines: Vec<_> = text.lines().map(|line| escape(&line.replace('\t', "    "))).collect();
    lines.join(&format!("\n{:indent$}", ""))
}

/// Rows in columns, each line after `indent`. An empty cell shows as `-`.
pub(super) fn table<const N: usize>(
    indent: &str,
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    table_of_any_width(indent, &heading, rows.into_iter().map(Vec::from))
}

/// As [`table`], for columns that are chosen at run time. Each row is as long as the heading.
pub(super) fn table_of_any_width(
    indent: &str,
    heading: &[&str],
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let cell = |text: String| if text.is_empty() { "-".into() } else { escape(&text) };
    let rows = [heading.iter().map(ToString::to_string).collect()].into_iter().chain(rows);
    let rows = Vec::from_iter(rows.map(|row| Vec::from_iter(row.into_iter().map(cell))));
    let widths = Vec::from_iter((0..heading.len()).map(|column| {
        let widths = rows.iter().map(|row| row[column].chars().count());
        widths.filter(|width| *width <= WIDEST_COLUMN).max().unwrap_or_default()
    }));
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}  "));
        format!("{indent}{}\n", cells.collect::<String>().trim_end())
    };
    rows.iter().map(line).collect()
}

/// JSON on one line. It escapes the control characters that JSON itself allows in strings, too.
pub(super) fn to_json(value: &impl Serialize) -> Result<String, BoxError> {
    let mut escaped = String::new();
    for character in serde_json::to_string(value)?.chars() {
        match is_control(character) {
            true => escaped += &format!("\\u{:04x}", u32::from(character)),
            false => escaped.push(character),
        }
    }
    Ok(escaped)
}

/// Writes text that is already escaped.
pub(super) fn print(text: &str) -> Result<(), BoxError> {
    Ok(io::stdout().write_all(text.as_bytes())?)
}

pub(super) fn print_line(text: &str) -> Result<(), BoxError> {
    print(&(escape(text) + "\n"))
}

pub(super) fn print_json(value: &impl Serialize) -> Result<(), BoxError> {
    print(&(to_json(value)? + "\n"))
}

/// Tells the operator something that is no part of the result.
pub(super) fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{}", escape(text));
}

/// Succeeds only if the operator agrees to `action`, which is a phrase such as "delete 3 tasks".
pub(super) fn confirm(action: &str) -> Result<(), BoxError> {
    let action = escape(action);
    if !io::stdin().is_terminal() {
        return Err(format!("this would {action}; add --yes to go ahead without a terminal").into());
    }
    let _ = write!(io::stderr(), "This will {action}. Go ahead? [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err("nothing was changed; answer y to go ahead".into()),
    }
}
