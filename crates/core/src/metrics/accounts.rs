//! What each pod of a node has been granted and has used, over its life.
//!
//! No series ever starts again from zero: its `started` label is the time from which it counts. So a bill
//! can be read off each series' last value, with no guess at resets or at the time between two scrapes.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::{
    Glance,
    text::{Kind, Labels, Text},
};
use crate::{
    model::{
        allocation::{Amount, Owner},
        id::PodName,
        policy,
    },
    node::state::{NodeState, RunningPod},
    scheduling::capacity::Holding,
};

pub const GRANTED_GPUS: &str = "gpuyard_pod_granted_gpus";
pub const GRANTED_SECONDS: &str = "gpuyard_pod_granted_gpu_seconds_total";
pub const USED_SECONDS: &str = "gpuyard_pod_used_gpu_seconds_total";
pub const MEASURED_SECONDS: &str = "gpuyard_pod_measured_gpu_seconds_total";
pub const POD_LABELS: &str = "gpuyard_pod_labels";

/// An ended pod's counters stay this long, so that a scrape gets their last values.
const LINGER_SECONDS: f64 = 600.0;
/// A reading says nothing of a longer time before it.
const MAX_GAP_SECONDS: f64 = 20.0;
const POINT_SECONDS: f64 = 10.0;
const HISTORY: usize = 60;
const LEAST_POINTS: usize = 3;
const MAX_LABELS: usize = 48;

/// Times are in seconds since 1970.
#[derive(Debug, Default)]
pub struct Accounts(BTreeMap<PodName, Account>);

#[derive(Debug, Default)]
struct Account {
    labels: policy::Labels,
    /// The pod's own start, which outlasts this agent.
    started: u64,
    opened: f64,
    ended: Option<f64>,
    gpus: f64,
    is_running: bool,
    used_seconds: Option<f64>,
    /// What it was granted while its use was known.
    measured_seconds: f64,
    read_at: f64,
    idle_since: Option<f64>,
    record: Record,
    /// The start of the point that is being gathered, and the GPU-seconds used by then.
    point: (f64, f64),
}

/// Completes a pod's labels, and gives its value.
type Series<'a> = dyn Fn(Labels, &Account) -> (Labels, Option<f64>) + 'a;

/// What `top` and `ui` fetch of one pod.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Record {
    /// The most that it has held on one card, since it or the agent started.
    #[serde(rename = "peakMiB")]
    pub peak_mib: f64,
    pub idle_seconds: Option<u64>,
    /// The age in seconds, the percent of one card's time, and the MiB, over all its cards. Oldest first.
    pub history: VecDeque<[u64; 3]>,
}

impl Record {
    /// The mean of the time that it has used, in cards. A pod that has only just begun is not judged.
    pub fn used_gpus(&self) -> Option<f64> {
        let (count, sum) =
            (self.history.len(), self.history.iter().map(|point| point[1]).sum::<u64>());
        (count >= LEAST_POINTS).then(|| sum as f64 / 100.0 / count as f64)
    }
}

/// A Kubernetes label's name as Prometheus has it, in the way of kube-state-metrics.
pub fn label_name(key: &str) -> String {
    format!("label_{}", key.replace(|it: char| !it.is_ascii_alphanumeric(), "_"))
}

fn full_name(pod: &PodName) -> String {
    format!("{}/{}", pod.namespace, pod.name)
}

impl Accounts {
    /// Opens an account for each pod that holds a GPU, and closes those of pods that have ended.
    pub fn observe(&mut self, state: &NodeState, now: f64) {
        let (Some(pods), status) = (&state.observed.pods, &state.plan.status) else { return };
        // A replica's part is known only while all of its card's are offered.
        let held = status.cards.iter().flat_map(|card| {
            let is_known = |it: &(Holding, f64)| {
                it.0.allocation.amount != Amount::Replica
                    || !(card.draining || card.advertised.is_empty())
            };
            card.holdings(&status.allocations).into_iter().filter(is_known)
        });
        let held = Vec::from_iter(held);
        for RunningPod { request, started, labels, is_pending, .. } in pods {
            let own = held.iter().filter(|(holding, _)| request.holds(holding.allocation));
            let (Some(gpus), &Some(started)) = (own.map(|it| it.1).reduce(|a, b| a + b), started)
            else {
                continue;
            };
            let opened = || Account { started, opened: now, read_at: now, ..Account::default() };
            let account = self.0.entry(request.pod_name()).or_insert_with(opened);
            account.labels.clone_from(labels);
            (account.gpus, account.is_running) = (account.gpus.max(gpus), !is_pending);
        }
        self.0.retain(|name, account| {
            if pods.iter().all(|pod| pod.request.uid != name.uid) {
                account.ended.get_or_insert(now);
            }
            account.ended.is_none_or(|ended| now < ended + LINGER_SECONDS)
        });
    }

    /// Takes a reading of all cards. `coding` are at work on video, for which they need no kernel.
    pub fn read(&mut self, cards: &[Glance], coding: &[Owner], now: f64) {
        for (name, account) in self.0.iter_mut().filter(|(_, account)| account.ended.is_none()) {
            let is_coding =
                coding.iter().any(|it| it.namespace == name.namespace && it.pod == name.name);
            let name = full_name(name);
            let own = cards.iter().filter_map(|card| card.pods.get(&name));
            let [mib, percent] = [0, 1]
                .map(|at| own.clone().map(|it| it[at]).reduce(|a, b| Some(a? + b?)).flatten());
            account.record.peak_mib =
                own.filter_map(|it| it[0]).fold(account.record.peak_mib, f64::max);
            account.read(mib, percent, now);
            account.idle_since.take_if(|_| is_coding);
        }
    }

    /// The pods that have run nothing for that long.
    pub fn idle(&self, seconds: u32, now: f64) -> impl Iterator<Item = &PodName> {
        let is_idle = move |it: &Account| {
            it.ended.is_none() && it.idle_since.is_some_and(|since| now - since >= seconds.into())
        };
        self.0.iter().filter(move |(_, account)| is_idle(account)).map(|(name, _)| name)
    }

    /// Of the pods on the card that run, by `namespace/name`.
    pub fn records(&self, card: &Glance, now: f64) -> BTreeMap<String, Record> {
        let running =
            self.0.iter().filter(|(_, account)| account.ended.is_none() && account.is_running);
        let record = |(name, account): (&PodName, &Account)| {
            let mut record = account.record.clone();
            record.idle_seconds = account.idle_since.map(|since| (now - since) as u64);
            record.history.iter_mut().for_each(|[at, ..]| *at = (now as u64).saturating_sub(*at));
            (full_name(name), record)
        };
        running.map(record).filter(|(name, _)| card.pods.contains_key(name)).collect()
    }

    pub fn render(&self, node: &str, now: f64) -> String {
        let mut text = Text::default();
        let mut family = |name, kind, help, read: &Series| {
            let series = Vec::from_iter(self.0.iter().map(|(pod, account)| {
                read(
                    Labels::default().and([
                        ("node", node),
                        ("namespace", &pod.namespace),
                        ("pod", &pod.name),
                    ]),
                    account,
                )
            }));
            text.family(name, kind, help, series.iter().map(|(labels, value)| (labels, *value)));
        };
        family(GRANTED_GPUS, Kind::Gauge, "The GPUs that it holds, in cards.", &|labels, it| {
            (labels.with("started", it.started), it.ended.is_none().then_some(it.gpus))
        });
        family(
            GRANTED_SECONDS,
            Kind::Counter,
            "The GPUs that it holds, times the time since it started.",
            &|labels, it| {
                let seconds = (it.ended.unwrap_or(now) - it.started as f64).max(0.0);
                (labels.with("started", it.started), Some(it.gpus * seconds))
            },
        );
        family(
            USED_SECONDS,
            Kind::Counter,
            "The time that its kernels have run, over all its cards.",
            &|labels, it| {
                (labels.with("started", (it.opened as u64).max(it.started)), it.used_seconds)
            },
        );
        family(
            MEASURED_SECONDS,
            Kind::Counter,
            "What it was granted while its use was known.",
            &|labels, it| {
                (
                    labels.with("started", (it.opened as u64).max(it.started)),
                    it.used_seconds.map(|_| it.measured_seconds),
                )
            },
        );
        family(
            POD_LABELS,
            Kind::Gauge,
            "The pod's Kubernetes labels, to split a bill by.",
            &|labels, it| {
                let own = BTreeMap::from_iter(
                    it.labels.iter().take(MAX_LABELS).map(|(key, value)| (label_name(key), value)),
                );
                (
                    labels
                        .with("started", it.started)
                        .and(own.iter().map(|(name, value)| (&**name, &***value))),
                    Some(1.0),
                )
            },
        );
        text.into()
    }
}

impl Account {
    fn read(&mut self, mib: Option<f64>, percent: Option<f64>, now: f64) {
        let seconds = (now - std::mem::replace(&mut self.read_at, now)).clamp(0.0, MAX_GAP_SECONDS);
        if let Some(percent) = percent {
            *self.used_seconds.get_or_insert(0.0) += seconds * percent / 100.0;
            self.measured_seconds += seconds * self.gpus;
        }
        // A pod whose use is not known is not idle.
        self.idle_since =
            (self.is_running && percent == Some(0.0)).then(|| self.idle_since.unwrap_or(now));

        let ((since, used_before), used) = (self.point, self.used_seconds.unwrap_or(0.0));
        // A little early, so that readings every 5 s do not make points of 15.
        if now - since > POINT_SECONDS - 1.0 {
            self.point = (now, used);
            if let Some(mib) = mib.filter(|_| self.is_running && since > 0.0) {
                let history = &mut self.record.history;
                history.drain(..history.len().saturating_sub(HISTORY - 1));
                history.push_back(
                    [now, 100.0 * (used - used_before) / (now - since), mib]
                        .map(|it| it.round() as u64),
                );
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{hear, pod_request, ready_node, shares};

    /// A node on which `default/a` has held a quarter of a card since second 1000.
    fn node() -> NodeState {
        let (mut node, mut request) = (ready_node(1), shares(&[1]));
        request.parts[0].share.compute = 25;
        hear(&mut node, &[pod_request("a", request)]);
        let pod = &mut node.observed.pods.as_mut().unwrap()[0];
        (pod.started, pod.is_pending) = (Some(1000), false);
        pod.labels = [("a.b/team", "x"), ("a-b/team", "x")]
            .map(|(key, value)| (key.into(), value.into()))
            .into();
        node
    }

    fn using(percent: Option<f64>) -> [Glance; 1] {
        [Glance {
            pods: [("default/a".into(), [Some(500.0), percent])].into(),
            ..Glance::default()
        }]
    }

    #[test]
    fn the_counters_outlast_a_restart_and_the_pod() {
        let (mut accounts, mut node) = (Accounts::default(), node());
        accounts.observe(&node, 1400.0);
        accounts.read(&using(Some(20.0)), &[], 1410.0);
        hear(&mut node, &[]);
        accounts.observe(&node, 1420.0);
        let text = accounts.render("n", 1500.0);
        let series = Vec::from_iter(text.lines().filter(|line| !line.starts_with('#')));
        assert_eq!(
            series,
            [
                r#"gpuyard_pod_granted_gpu_seconds_total{node="n",namespace="default",pod="a",started="1000"} 105"#,
                r#"gpuyard_pod_used_gpu_seconds_total{node="n",namespace="default",pod="a",started="1400"} 2"#,
                r#"gpuyard_pod_measured_gpu_seconds_total{node="n",namespace="default",pod="a",started="1400"} 2.5"#,
                r#"gpuyard_pod_labels{node="n",namespace="default",pod="a",started="1000",label_a_b_team="x"} 1"#,
            ]
        );
        accounts.observe(&node, 2020.0);
        assert_eq!(accounts.render("n", 2020.0), "");
    }

    #[test]
    fn any_work_or_a_missing_reading_ends_idleness() {
        for (interruption, idle) in [(Some(0.0), 1), (Some(0.5), 0), (None, 0)] {
            let mut accounts = Accounts::default();
            accounts.observe(&node(), 1000.0);
            for (at, percent) in [(1005.0, Some(0.0)), (1035.0, interruption), (1065.0, Some(0.0))]
            {
                accounts.read(&using(percent), &[], at);
            }
            assert_eq!(accounts.idle(60, 1065.0).count(), idle);
        }
    }

    #[test]
    fn a_pod_that_only_codes_video_is_not_idle() {
        let mut accounts = Accounts::default();
        accounts.observe(&node(), 1000.0);
        let coding =
            [Owner { namespace: "default".into(), pod: "a".into(), container: String::new() }];
        [1005.0, 1065.0].into_iter().for_each(|at| accounts.read(&using(Some(0.0)), &coding, at));
        assert_eq!(accounts.idle(60, 1065.0).count(), 0);
    }
}
