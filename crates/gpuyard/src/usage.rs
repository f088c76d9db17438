//! `gpuyard usage`

use std::{
    env,
    io::{self, Write},
};

use anyhow::{Result, ensure};
use gpuyard_client::usage::{self, Usage};
use gpuyard_core::metrics::bill::{Bill, Hours, IdlePod, Period};
use jiff::{Span, SpanRelativeTo, Timestamp, civil::Date, tz::TimeZone};
use serde_json::json;

use crate::table;

const NAMESPACE: &str = "namespace";
const MAX_LISTED: usize = 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The Prometheus that scrapes gpuyard; a bearer token for it goes in PROMETHEUS_TOKEN
    #[arg(long, value_name = "URL")]
    prometheus: String,
    /// The start: a time before the end, such as 12h or 30d, or a date in UTC, such as 2026-11-01
    #[arg(long, value_name = "WHEN", default_value = "30d", value_parser = when)]
    since: When,
    /// The end, likewise [default: now]
    #[arg(long, value_name = "WHEN", value_parser = when)]
    until: Option<When>,
    /// Group by namespace, or by this label of the pods
    #[arg(long, value_name = "LABEL", default_value = NAMESPACE)]
    by: String,
    /// How to print it
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Json,
    Csv,
}

/// In seconds.
#[derive(Debug, Clone, Copy, PartialEq)]
enum When {
    Before(i64),
    At(i64),
}

fn when(text: &str) -> Result<When, &'static str> {
    let midnight =
        || text.parse::<Date>().ok().filter(|_| !text.contains(':'))?.to_zoned(TimeZone::UTC).ok();
    let time = text.parse::<Timestamp>().ok().or_else(|| Some(midnight()?.timestamp()));
    let span = || text.parse::<Span>().ok()?.to_duration(SpanRelativeTo::days_are_24_hours()).ok();
    (time.map(|time| When::At(time.as_second())).or_else(|| Some(When::Before(span()?.as_secs().abs()))))
        .ok_or("give a length such as 12h or 30d, a date such as 2026-11-01, or a time such as 2026-11-01T00:00:00+01:00")
}

impl When {
    fn from(self, end: i64) -> i64 {
        match self {
            Self::Before(seconds) => end - seconds,
            Self::At(time) => time,
        }
    }
}

pub(crate) fn run(Args { prometheus, since, until, by, output }: Args) -> Result<()> {
    let now = Timestamp::now().as_second();
    let to = until.map_or(now, |until| until.from(now));
    let period = Period { from: since.from(to), to: to.min(now) };
    ensure!(
        (0..period.to).contains(&period.from),
        "the period is empty; --since must be in the past, and before --until"
    );
    let (from, to) = (Timestamp::from_second(period.from)?, Timestamp::from_second(period.to)?);

    let label = Some(&*by).filter(|by| *by != NAMESPACE);
    let Usage { bill, is_covered } =
        usage::load(&prometheus, env::var("PROMETHEUS_TOKEN").ok(), period, label)?;
    if !is_covered {
        eprintln!(
            "gpuyard: Prometheus has none of gpuyard's metrics from the day before {from}, so hours may be missing; check its retention, and that it scrapes the agents"
        );
    }
    let text = match output {
        Format::Json => format!(
            "{:#}\n",
            json!({ "from": from.to_string(), "to": to.to_string(), "by": by, "groups": bill.groups, "idlePods": bill.idle_pods })
        ),
        Format::Csv => csv(&by, &bill)?,
        Format::Table if bill.groups.is_empty() => {
            format!("No pod held a GPU from {from} to {to}.\n")
        }
        Format::Table => format!("GPU-hours from {from} to {to}\n\n{}", tables(&by, &bill)),
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn row(name: String, Hours { granted, used, idle }: Hours, digits: usize) -> [String; 4] {
    [name, format!("{granted:.digits$}"), format!("{used:.digits$}"), format!("{idle:.digits$}")]
}

fn tables(by: &str, bill: &Bill) -> String {
    let groups = bill.groups.iter().map(|group| row(table::plain(&group.name), group.hours, 2));
    let idle = bill.idle_pods.iter().take(MAX_LISTED).map(
        |IdlePod { namespace, name, hours, peak_mib, enough }| {
            let peak = peak_mib.map_or("-".into(), |mib| format!("{mib:.0}"));
            [
                table::plain(&format!("{namespace}/{name}")),
                format!("{:.2}", hours.idle),
                peak,
                enough.clone().unwrap_or("-".into()),
            ]
        },
    );
    let parts = [
        table::render([&by.to_uppercase(), "GRANTED", "USED", "IDLE"], groups),
        table::render(["IDLE POD", "IDLE", "PEAK (MiB)", "WOULD HAVE SERVED"], idle),
        match bill.idle_pods.len().saturating_sub(MAX_LISTED) {
            0 => String::new(),
            more => format!("-o json lists {more} more."),
        },
    ];
    parts.join("\n").trim_end().to_owned() + "\n"
}

fn csv(by: &str, bill: &Bill) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record([&inert(by), "granted_gpu_hours", "used_gpu_hours", "idle_gpu_hours"])?;
    for group in &bill.groups {
        writer.write_record(row(inert(&group.name), group.hours, 6))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// A spreadsheet runs a cell that starts with a sign, and some split a line at semicolons.
fn inert(text: &str) -> String {
    let part = |part: &str| {
        format!(
            "{}{part}",
            if part.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@']) {
                "'"
            } else {
                ""
            }
        )
    };
    Vec::from_iter(table::plain(text).split(';').map(part)).join(";")
}

#[cfg(test)]
mod tests {
    use gpuyard_core::metrics::bill::Group;

    use super::*;

    #[test]
    fn a_period_is_given_by_lengths_dates_or_times() {
        assert_eq!(when("30d"), Ok(When::Before(30 * 86_400)));
        assert_eq!(when("1h30m"), Ok(When::Before(5400)));
        assert_eq!(when("1970-01-02"), Ok(When::At(86_400)));
        assert_eq!(when("1970-01-02T00:00:00+01:00"), Ok(When::At(82_800)));
        for unclear in ["30", "1mo", "November", "1970-01-02T12:00"] {
            assert!(when(unclear).is_err(), "{unclear}");
        }
    }

    #[test]
    fn no_cell_of_the_csv_is_a_formula() {
        let groups = ["=1+1", "\t@SUM(A1)", "a;-2", "team-a"]
            .map(|name| Group { name: name.into(), hours: Hours::default() });
        let text = csv("+x", &Bill { groups: groups.into(), idle_pods: Vec::new() }).unwrap();
        let cells = Vec::from_iter(text.lines().filter_map(|line| line.split(',').next()));
        assert_eq!(cells, ["'+x", "'=1+1", "' @SUM(A1)", "a;'-2", "team-a"]);
    }
}
