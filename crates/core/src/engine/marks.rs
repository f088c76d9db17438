//! Each line that we add to a TOML file, or change in it, says so in a comment. So the file carries
//! its own undo, wherever it is copied and whatever else is edited later.

use std::ops::Range;

use anyhow::{Result, ensure};

/// The number is the format's version.
const MARK: &str = " # gpuyard/1 ";
const ADDED: &str = "added this";
const WAS: &str = "changed this from: ";
const MADE: &str = "made this file";
const UNMARKED: &str = "took off a byte-order mark";
const BOM: char = '\u{feff}';

/// The text to edit. containerd 2 refuses a byte-order mark, so that goes until [`undo`].
pub fn begin(file: Option<&str>) -> String {
    let note = |what| format!("{}{what}", MARK.trim_start());
    match file {
        None => note(MADE) + "\n",
        Some(text) if let Some(rest) = text.strip_prefix(BOM) => {
            note(UNMARKED) + line_ending(rest) + rest
        }
        Some(text) => text.into(),
    }
}

/// That of the first line.
fn line_ending(text: &str) -> &'static str {
    if text.split_once('\n').is_some_and(|(first, _)| first.ends_with('\r')) {
        "\r\n"
    } else {
        "\n"
    }
}

/// Puts `lines` after the line that ends at `end`, which keeps its own kind of ending.
fn insert_after(text: &mut String, end: usize, lines: &[&str]) {
    let ending = line_ending(if end < text.len() { &text[end..] } else { text });
    text.insert_str(end, &format!("{ending}{}{MARK}{ADDED}", lines.join(ending)));
}

/// The line around a position, without its ending.
fn line_at(text: &str, at: usize) -> Range<usize> {
    let start = text[..at].rfind('\n').map_or(0, |newline| newline + 1);
    let end = text[at..].find('\n').map_or(text.len(), |newline| at + newline);
    start..start + text[start..end].trim_end_matches('\r').len()
}

/// Adds a line after the one around `after`, or else first.
pub(super) fn add(text: &mut String, after: Option<usize>, line: &str) {
    match after {
        Some(at) => insert_after(text, line_at(text, at).end, &[line]),
        None => text.insert_str(0, &format!("{line}{MARK}{ADDED}{}", line_ending(text))),
    }
}

/// Adds a table's header last, set off by a blank line.
pub(super) fn add_header(text: &mut String, header: &str) {
    let end = text
        .strip_suffix('\n')
        .map_or(text.len(), |rest| rest.strip_suffix('\r').unwrap_or(rest).len());
    insert_after(text, end, &["", header]);
}

/// Makes the lines that we added the user's own.
pub(super) fn disown(text: &str) -> String {
    text.replace(&format!("{MARK}{ADDED}"), "")
}

pub(super) fn replace(text: &mut String, span: Range<usize>, new: &str) -> Result<()> {
    let line = line_at(text, span.start);
    ensure!(
        span.end <= line.end,
        "{} is written over several lines; put it on one",
        text[line].trim()
    );
    let old = text[line.clone()].to_owned();
    if !old.contains(MARK) {
        text.insert_str(line.end, &format!("{MARK}{WAS}{old}"));
    }
    text.replace_range(span, new);
    Ok(())
}

/// The file as it would be without us; nothing if there would be no file.
pub fn undo(text: &str) -> Option<String> {
    let lines: Vec<&str> = text.split_inclusive('\n').collect();
    let (mut kept, mut made, mut bom) = (Vec::<String>::new(), false, false);
    for (number, whole) in lines.iter().enumerate() {
        let line = whole.trim_end_matches(['\r', '\n']);
        let ending = &whole[line.len()..];
        let (content, note) = split(line);
        let is_header = content.trim_start().starts_with('[');
        match note {
            // Someone's own setting has come to lie under our header, and would fall into another table.
            Some(ADDED) if is_header && has_foreign_setting(&lines[number + 1..]) => {
                kept.push(content.to_owned() + ending)
            }
            Some(note @ (ADDED | MADE | UNMARKED)) => {
                (made, bom) = (made || note == MADE, bom || note == UNMARKED);
                if is_header {
                    kept.pop_if(|last| last.trim().is_empty());
                }
                // We had given the last line an ending, in order to follow it.
                if let (Some(last), "") = (kept.last_mut(), ending) {
                    last.truncate(last.trim_end_matches(['\r', '\n']).len());
                }
            }
            Some(note) if let Some(old) = note.strip_prefix(WAS) => {
                kept.push(old.to_owned() + ending)
            }
            _ => kept.push((*whole).to_owned()),
        }
    }
    let text = kept.concat();
    (!made || !text.trim().is_empty()).then(|| if bom { format!("{BOM}{text}") } else { text })
}

/// A line's content, and our note on it.
fn split(line: &str) -> (&str, Option<&str>) {
    match line.split_once(MARK.trim_start()) {
        Some((content, note)) => (content.strip_suffix(' ').unwrap_or(content), Some(note)),
        None => (line, None),
    }
}

fn has_foreign_setting(following: &[&str]) -> bool {
    let mut table =
        following.iter().map(|line| line.trim()).take_while(|line| !line.starts_with('['));
    table.any(|line| {
        !line.is_empty() && !line.starts_with(['#', '{']) && split(line).1 != Some(ADDED)
    })
}
