//! GPU-hours over a period, from the series of [`accounts`](super::accounts) as Prometheus has kept them.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{
    MIB,
    accounts::{
        GRANTED_GPUS, GRANTED_SECONDS, MEASURED_SECONDS, POD_LABELS, USED_SECONDS, label_name,
    },
};
use crate::{
    model::policy::Labels,
    sharing::waste::{Held, Waste},
};

pub const QUERIES: usize = 9;
/// How far before the period a counter's last value is looked for.
const LOOKBACK: &str = "1d";
/// The group of pods that lack the label.
const UNLABELLED: &str = "(none)";

/// In seconds since 1970.
#[derive(Debug, Clone, Copy)]
pub struct Period {
    pub from: i64,
    pub to: i64,
}

/// One series of a query's result.
#[derive(Debug, Clone, Default)]
pub struct Sample {
    pub labels: Labels,
    pub value: f64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Hours {
    #[serde(rename = "grantedGpuHours")]
    pub granted: f64,
    #[serde(rename = "usedGpuHours")]
    pub used: f64,
    /// Leaves out the time in which use was not known.
    #[serde(rename = "idleGpuHours")]
    pub idle: f64,
}

#[derive(Debug, Serialize)]
pub struct Group {
    pub name: String,
    #[serde(flatten)]
    pub hours: Hours,
}

#[derive(Debug, Serialize)]
pub struct IdlePod {
    pub namespace: String,
    pub name: String,
    #[serde(flatten)]
    pub hours: Hours,
    #[serde(rename = "peakMiB")]
    pub peak_mib: Option<f64>,
    pub enough: Option<String>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Bill {
    pub groups: Vec<Group>,
    /// The most idle first.
    pub idle_pods: Vec<IdlePod>,
}

/// A pod's namespace, name and node, and the time from which a series counts.
type Key<'a> = ([&'a str; 3], i64);
type Values<'a> = BTreeMap<Key<'a>, f64>;

impl Sample {
    fn label(&self, name: &str) -> &str {
        self.labels.get(name).map_or("", String::as_str)
    }

    fn key(&self) -> Key<'_> {
        (
            ["namespace", "pod", "node"].map(|name| self.label(name)),
            self.label("started").parse().unwrap_or(0),
        )
    }
}

/// To be asked at the period's end. `label` is the Kubernetes label to group by, if not the namespace.
/// Each drops the labels of the agent's own pod, which change when it restarts.
pub fn queries(Period { from, to }: Period, label: Option<&str>) -> [String; QUERIES] {
    let (seconds, by) = (to - from, "namespace, pod, node, started");
    let last = |name| format!("max by ({by}) (max_over_time({name}[{seconds}s]))");
    let before =
        |name| format!("max by ({by}) (max_over_time({name}[{LOOKBACK}] offset {seconds}s))");
    let on_one_card = |name| {
        format!(
            "max by (namespace, pod, node) (sum by (namespace, pod, node, uuid) (max by (namespace, pod, node, uuid, container) (max_over_time({name}[{seconds}s]))))"
        )
    };
    let label = label_name(label.unwrap_or_default());
    [
        last(GRANTED_GPUS),
        last(GRANTED_SECONDS),
        last(USED_SECONDS),
        before(USED_SECONDS),
        last(MEASURED_SECONDS),
        before(MEASURED_SECONDS),
        on_one_card("gpuyard_container_memory_used_bytes"),
        on_one_card("gpuyard_container_memory_granted_bytes"),
        format!(
            r#"max by ({by}, {label}) (max_over_time({POD_LABELS}{{{label}!=""}}[{seconds}s]))"#
        ),
    ]
}

/// It has a result if Prometheus reaches back to the period's start.
pub fn coverage_query(Period { from, to }: Period) -> String {
    format!("count(count_over_time(gpuyard_gpu_healthy[{LOOKBACK}] offset {}s))", to - from)
}

/// `results` are those of [`queries`], in their order.
pub fn bill<'a>(period: Period, label: Option<&str>, results: &'a [Vec<Sample>; QUERIES]) -> Bill {
    let [gpus, granted, used, used_before, measured, measured_before, peaks, sizes, _] = results
        .each_ref()
        .map(|samples| BTreeMap::from_iter(samples.iter().map(|it| (it.key(), it.value))));
    let label = label.map(label_name);
    // A pod whose label was changed has two series, and is billed once.
    let mut names = BTreeMap::<_, &str>::new();
    for (sample, label) in results[QUERIES - 1].iter().filter_map(|it| Some((it, label.as_ref()?)))
    {
        let name = names.entry(sample.key()).or_default();
        *name = sample.label(label).max(name);
    }

    let growth = |(last, before): (Values<'a>, Values<'a>)| {
        let mut hours = Values::new();
        for (key, seconds) in &last {
            // The agent may have begun this series long after the pod began.
            if let Some((pod, _)) = granted.range((key.0, i64::MIN)..=*key).next_back() {
                *hours.entry(*pod).or_default() +=
                    (seconds - before.get(key).unwrap_or(&0.0)).max(0.0) / 3600.0;
            }
        }
        hours
    };
    let [spent, measured] = [(used, used_before), (measured, measured_before)].map(growth);

    let (mut groups, mut idle_pods) = (BTreeMap::<&str, Hours>::new(), Vec::new());
    for (key @ &(pod @ [namespace, name, _], started), seconds) in &granted {
        let before = match (gpus.get(key), (period.from - started).max(0)) {
            (_, 0) => 0.0,
            (Some(gpus), seconds) => gpus * seconds as f64,
            // It ended before the period, and its counter lingered into it.
            (None, _) => continue,
        };
        let (granted, used) = ((seconds - before).max(0.0) / 3600.0, spent.get(key).copied());
        let measured = measured.get(key).map_or(0.0, |it| it.min(granted));
        let hours = Hours {
            granted,
            used: used.unwrap_or(0.0),
            idle: used.map_or(0.0, |used| (measured - used).max(0.0)),
        };
        let group =
            if label.is_some() { names.get(key).copied().unwrap_or(UNLABELLED) } else { namespace };
        let sum = groups.entry(group).or_default();
        *sum = Hours {
            granted: sum.granted + granted,
            used: sum.used + hours.used,
            idle: sum.idle + hours.idle,
        };

        let [peak_mib, granted_mib] =
            [&peaks, &sizes].map(|bytes| bytes.get(&(pod, 0)).map(|it| it / MIB));
        let held = Held {
            cards: gpus.get(key).map_or(1, |gpus| gpus.ceil() as u64),
            used_ratio: used.map(|used| used / measured),
            granted_mib: granted_mib.unwrap_or(0.0),
            peak_mib: peak_mib.unwrap_or(0.0),
        };
        if let Some(Waste { is_idle: true, enough }) = held.waste() {
            let (namespace, name) = (namespace.into(), name.into());
            idle_pods.push(IdlePod {
                namespace,
                name,
                hours,
                peak_mib,
                enough: peak_mib.and(enough),
            });
        }
    }
    idle_pods.sort_by(|a, b| b.hours.idle.total_cmp(&a.hours.idle));
    Bill {
        groups: groups
            .into_iter()
            .map(|(name, hours)| Group { name: name.into(), hours })
            .collect(),
        idle_pods,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hours_that_nobody_measured_are_granted_and_not_idle() {
        let series = |started: i64, hours: f64| {
            let labels =
                [("namespace", "a".into()), ("pod", "b".into()), ("started", started.to_string())];
            vec![Sample {
                labels: labels.map(|(name, value)| (name.into(), value)).into(),
                value: hours * 3600.0,
            }]
        };
        // The pod began an hour before the period, and the agent two hours before its end.
        let mut results: [Vec<Sample>; QUERIES] = Default::default();
        (results[0], results[1]) = (series(0, 1.0 / 3600.0), series(0, 101.0));
        (results[2], results[4]) = (series(99 * 3600, 1.5), series(99 * 3600, 2.0));
        let bill = bill(Period { from: 3600, to: 101 * 3600 }, None, &results);
        assert_eq!(bill.groups[0].hours, Hours { granted: 100.0, used: 1.5, idle: 0.5 });
        assert!(bill.idle_pods.is_empty());
    }
}
