//! A TOML file that is read as a tree and edited as lines, so that every other byte stays. It may be
//! a Go template, as k3s has them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use toml_edit::{Document, Item, Key, TableLike, Value};

use super::marks;

/// containerd's whole default config has 12 KiB. A parse takes a hundred times the text's size.
const MAX_BYTES: usize = 1 << 20;

#[derive(Debug, Clone)]
pub struct TomlFile {
    pub path: PathBuf,
    text: String,
    /// The parse of the text with any template masked, which leaves every position as it is.
    document: Document<String>,
}

/// Keys below some table, and the value as it is written.
pub(super) type Setting = (Vec<String>, String);

impl TomlFile {
    /// `text` is absent for a file that is yet to be made.
    pub fn open(path: &Path, text: Option<&str>) -> Result<Self> {
        ensure!(
            text.unwrap_or_default().len() <= MAX_BYTES,
            "{} is larger than 1 MiB, which no engine's config is; check that it is the right file",
            path.display()
        );
        // First as it is, so that an error has the line that the user sees.
        Self::parse(path, text.unwrap_or_default().trim_start_matches('\u{feff}').into())?;
        Self::parse(path, marks::begin(text))
    }

    fn parse(path: &Path, text: String) -> Result<Self> {
        let masked = if is_template(path) { mask(&text) } else { text.clone() };
        let document = Document::parse(masked).map_err(|error| {
            let line = text
                .bytes()
                .take(error.span().map_or(0, |span| span.start))
                .filter(|&byte| byte == b'\n')
                .count()
                + 1;
            anyhow!(
                "{}, line {line}: {}; correct it and run this again",
                path.display(),
                error.message().trim().replace('\n', ", ")
            )
        })?;
        Ok(Self { path: path.into(), text, document })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn get(&self, keys: &[&str]) -> Option<&Item> {
        keys.iter().try_fold(self.document.as_item(), |item, key| item.get(key))
    }

    /// Everything below a table, each value on one line.
    pub(super) fn settings(&self, keys: &[&str]) -> Vec<Setting> {
        let mut settings = Vec::new();
        if let Some(table) = self.get(keys).and_then(Item::as_table_like) {
            self.collect(table, &[], &mut settings);
        }
        settings
    }

    fn collect(&self, table: &dyn TableLike, above: &[String], settings: &mut Vec<Setting>) {
        for (key, item) in table.iter() {
            let keys = [above, &[key.to_owned()]].concat();
            match (item.as_table_like(), item.as_value()) {
                (Some(table), _) => self.collect(table, &keys, settings),
                (_, Some(value)) => settings.push((keys, self.on_one_line(value))),
                _ => {}
            }
        }
    }

    fn on_one_line(&self, value: &Value) -> String {
        let written = &self.text[value.span().unwrap_or_default()];
        match value {
            Value::Array(items) if written.contains('\n') => {
                format!(
                    "[{}]",
                    items.iter().map(|item| self.on_one_line(item)).collect::<Vec<_>>().join(", ")
                )
            }
            Value::String(text) if written.contains('\n') => quoted(text.value()),
            _ => written.into(),
        }
    }

    pub(super) fn set_text(&mut self, keys: &[&str], text: &str) -> Result<()> {
        if self.get(keys).and_then(Item::as_str) == Some(text) {
            Ok(())
        } else {
            self.set(keys, &quoted(text))
        }
    }

    /// Sets those of `settings` that the table lacks.
    pub(super) fn fill(&mut self, table: &[&str], settings: &[Setting]) -> Result<()> {
        for (keys, value) in settings {
            let keys: Vec<_> =
                table.iter().copied().chain(keys.iter().map(String::as_str)).collect();
            if self.get(&keys).is_none() {
                self.set(&keys, value)?;
            }
        }
        Ok(())
    }

    /// Refuses a template that writes `word` only under some condition, which we cannot see through.
    pub(super) fn ensure_unconditional(&self, word: &str) -> Result<()> {
        let code = |text: &str| {
            text.lines()
                .filter(|line| line.split('#').next().is_some_and(|code| code.contains(word)))
                .count()
        };
        ensure!(
            code(&self.text) == code(self.document.raw()),
            "{} sets {word} within a template's condition; take that out, or edit it by hand",
            self.path.display()
        );
        Ok(())
    }

    pub(super) fn set(&mut self, keys: &[&str], value: &str) -> Result<()> {
        let mut text = self.text.clone();
        // The deepest part of the path that exists.
        let (depth, item) = (0..=keys.len())
            .rev()
            .find_map(|depth| Some((depth, self.get(&keys[..depth])?)))
            .context("no root")?;
        let is_written_out = |item: &Item| {
            item.as_table().is_some_and(|table| !table.is_implicit() && !table.is_dotted())
        };
        match item {
            Item::Value(old) if depth == keys.len() => {
                marks::replace(&mut text, old.span().context("no position")?, value)?
            }
            Item::Value(Value::InlineTable(table))
                if let Some(span) = table.span().filter(|_| !table.is_dotted()) =>
            {
                let nested = keys[depth + 1..].iter().rev().fold(value.to_owned(), |inner, key| {
                    format!("{{ {} = {inner} }}", dotted(&[key]))
                });
                let entry = format!(
                    " {} = {nested}{}",
                    dotted(&keys[depth..=depth]),
                    if table.is_empty() { " " } else { "," }
                );
                marks::replace(&mut text, span.start + 1..span.start + 1, &entry)?;
            }
            // A table with a header of its own, or one that dotted keys have begun, goes on where it is.
            Item::Table(table)
                if depth + 1 == keys.len()
                    && (depth == 0 || is_written_out(item) || table.is_dotted()) =>
            {
                let header = (1..=depth)
                    .rev()
                    .find(|&depth| self.get(&keys[..depth]).is_some_and(is_written_out));
                let last = header.and_then(|depth| {
                    let table = self.get(&keys[..depth])?.as_table()?;
                    let values =
                        table.get_values().into_iter().filter_map(|(_, value)| value.span());
                    values.map(|span| span.end).chain(table.span().map(|span| span.start)).max()
                });
                marks::add(
                    &mut text,
                    last,
                    &format!("{} = {value}", dotted(&keys[header.unwrap_or(0)..])),
                );
            }
            Item::Table(_) if depth < keys.len() => {
                marks::add_header(&mut text, &format!("[{}]", dotted(&keys[..keys.len() - 1])));
                return Self::parse(&self.path, text).and_then(|file| {
                    *self = file;
                    self.set(keys, value)
                });
            }
            _ => bail!(
                "{} has a value of the wrong kind at {}",
                self.path.display(),
                dotted(&keys[..depth])
            ),
        }
        *self = Self::parse(&self.path, text)?;
        Ok(())
    }
}

/// The text at `keys` in the last of the files that has it.
pub fn last<'a>(files: &'a [TomlFile], keys: &[&str]) -> Option<(&'a TomlFile, &'a str)> {
    files.iter().rev().find_map(|file| Some((file, file.get(keys)?.as_str()?)))
}

pub fn is_template(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "tmpl")
}

pub(super) fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

fn dotted(keys: &[&str]) -> String {
    keys.iter().map(|key| Key::new(*key).to_string()).collect::<Vec<_>>().join(".")
}

/// Blanks what a Go template writes only sometimes, and makes a string of each value that it computes.
fn mask(template: &str) -> String {
    let mut depth = 0_usize;
    let mask_line = |whole: &str| {
        let line = whole.trim_end_matches(['\r', '\n']);
        let (was_inside, mut steers) = (depth > 0, false);
        for action in line.split("{{").skip(1) {
            let word =
                action.trim_start_matches(['-', ' ']).split(|c: char| !c.is_alphabetic()).next();
            match word {
                Some("if" | "range" | "with" | "define" | "block") => {
                    (depth, steers) = (depth + 1, true)
                }
                Some("end") => (depth, steers) = (depth.saturating_sub(1), true),
                _ => {}
            }
        }
        let masked = match line.split_once('=') {
            _ if !was_inside && (!line.contains("{{") || line.trim_start().starts_with('#')) => {
                line.to_owned()
            }
            Some((key, rest)) if !was_inside && !steers && !key.contains("{{") => {
                let value = rest.split(" #").next().unwrap_or(rest).trim();
                let filler = format!("\"{}\"", "?".repeat(value.len().saturating_sub(2)));
                format!("{key}={}", rest.replacen(value, &filler, 1))
            }
            _ => " ".repeat(line.len()),
        };
        masked + &whole[line.len()..]
    };
    template.split_inclusive('\n').map(mask_line).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::subsequence};

    use super::*;
    use crate::fixtures::seeded;

    fn open(text: &str) -> TomlFile {
        TomlFile::open("/config.toml".as_ref(), Some(text)).unwrap()
    }

    #[track_caller]
    fn check(before: &str, after: &str) {
        let mut file = open(before);
        file.set(&["a", "b", "c"], "2").unwrap();
        assert_eq!(file.text().replace(" # gpuyard/1", " #"), after);
        assert_eq!(marks::undo(file.text()).unwrap(), before);
    }

    #[test]
    fn edits_a_table_however_it_is_written() {
        check("x = 1", "x = 1\n\n[a.b] # added this\nc = 2 # added this");
        check(
            "[a.b]\r\nx = [\r\n1]\r\n\r\n[z]\r\n",
            "[a.b]\r\nx = [\r\n1]\r\nc = 2 # added this\r\n\r\n[z]\r\n",
        );
        check("[a.b]\n c = 1 # why\n", "[a.b]\n c = 2 # why # changed this from:  c = 1 # why\n");
        check("x = 1\r\n[a.b]\n", "x = 1\r\n[a.b]\nc = 2 # added this\n");
        check("[a]\nb.x = 1\n", "[a]\nb.x = 1\nb.c = 2 # added this\n");
        check(
            "a = { x = 1 }\n",
            "a = { b = { c = 2 }, x = 1 } # changed this from: a = { x = 1 }\n",
        );
    }

    #[test]
    fn later_edits_outlive_the_undo_and_stay_in_their_table() {
        let mut file = open("[z]\n");
        file.set(&["a", "b"], "2").unwrap();
        assert_eq!(
            marks::undo(&format!("x = 1\n{}own = 3\n", file.text())).unwrap(),
            "x = 1\n[z]\n\n[a]\nown = 3\n"
        );
    }

    #[test]
    fn an_error_has_its_line() {
        let error =
            TomlFile::open("/c.toml".as_ref(), Some("\u{feff}a = 1\r\n\r\nb = \r\n")).unwrap_err();
        assert!(error.to_string().starts_with("/c.toml, line 3: "), "{error}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 512, ..seeded() })]
        #[test]
        fn any_edits_are_undone_to_the_byte(
            lines in subsequence(vec!["", "# é", "v = 0", "[a]", "d.x = 1", "i = { y = 1 }", "", "[a.b]", "  c = 'old'", "[z]", " ", ""], 0..=12),
            paths in subsequence(vec!["top", "a.b.c", "a.b.n", "a.d.n", "a.i.m.n", "a.new.n", "new.n"], 1..=7).prop_shuffle(),
            ending in "\n|\r\n", bom in "\u{feff}?",
        ) {
            let before = bom + &lines.join(&ending);
            let mut file = open(&before);
            let paths: Vec<Vec<_>> = paths.iter().map(|path| path.split('.').collect()).collect();
            for keys in &paths {
                file.set_text(keys, "new").unwrap();
            }
            prop_assert!(paths.iter().all(|keys| file.get(keys).and_then(Item::as_str) == Some("new")));
            prop_assert_eq!(marks::undo(file.text()), Some(before));
        }
    }
}
