//! Prometheus's text format. Written here, since the client crates rename counters that lack `_total`.

use std::fmt::{Display, Write};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(Debug, Clone, Copy)]
pub enum Kind {
    Gauge,
    Counter,
    Histogram,
}

/// Escaped once, for all the series that have them.
#[derive(Debug, Clone, Default)]
pub struct Labels(String);

#[derive(Debug, Default)]
pub struct Text(String);

impl Labels {
    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        let value =
            value.to_string().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        _ = write!(self.0, "{}{name}=\"{value}\"", if self.0.is_empty() { "" } else { "," });
        self
    }

    pub fn and<'a>(self, pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        pairs.into_iter().fold(self, |labels, (name, value)| labels.with(name, value))
    }
}

impl Text {
    /// Leaves out the series that have no value, and a family that has none left.
    pub fn family<'a>(
        &mut self,
        name: &str,
        kind: Kind,
        help: &str,
        series: impl IntoIterator<Item = (&'a Labels, Option<f64>)>,
    ) {
        let known = series
            .into_iter()
            .filter_map(|(labels, value)| Some((labels, value.filter(|value| value.is_finite())?)));
        for (at, (labels, value)) in known.enumerate() {
            if at == 0 {
                self.head(name, kind, help);
            }
            self.sample(name, labels, value);
        }
    }

    pub(super) fn head(&mut self, name: &str, kind: Kind, help: &str) {
        _ = writeln!(
            self.0,
            "# HELP {name} {help}\n# TYPE {name} {}",
            format!("{kind:?}").to_lowercase()
        );
    }

    pub(super) fn sample(&mut self, name: &str, Labels(labels): &Labels, value: f64) {
        _ = match labels.is_empty() {
            true => writeln!(self.0, "{name} {value}"),
            false => writeln!(self.0, "{name}{{{labels}}} {value}"),
        };
    }
}

impl From<Text> for String {
    fn from(text: Text) -> Self {
        text.0
    }
}
