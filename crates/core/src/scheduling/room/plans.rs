//! The plans that are under way, and those of the last hour. Every replica reads the same, and takes its holds
//! from them, so a hold ends with its plan whoever has made that.

use serde::{Deserialize, Serialize};

use crate::{
    model::id::{PodName, PodUid},
    scheduling::footprint::Hold,
};

pub const FORMAT: u32 = 1;
const HOUR: i64 = 3600;
/// A replica that has not evicted a plan's victims by then has probably died.
const TAKEN_OVER_AFTER: i64 = 10;
const WATCH_LAG: i64 = 3;
/// All plans must fit in one annotation. The budget bounds the moves, and this the rest.
const MAX_PAST_VICTIMS: usize = 100;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Plans {
    pub version: u32,
    /// Oldest first.
    #[serde(default)]
    pub plans: Vec<Plan>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reason {
    Idle,
    Move,
    Preemption,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Open,
    Done,
    /// Its pod did not get the room.
    Failed,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    pub reason: Reason,
    pub state: State,
    pub node: String,
    /// The pod that gets the room. Absent where the node is being emptied.
    pub pod: Option<PodName>,
    pub hold: Option<Hold>,
    pub victims: Vec<Victim>,
    /// When a replica last set about evicting, in seconds since 1970.
    pub started: Option<i64>,
    /// How long the holds last from then.
    pub patience_seconds: i64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Victim {
    pub pod: PodName,
    pub owner: Option<PodUid>,
    pub from: String,
    pub to: Option<String>,
    pub hold: Option<Hold>,
}

/// What has become of the pods.
pub trait Pods {
    fn waits(&self, uid: &PodUid) -> bool;
    /// The pods on the node that have this UID or this controller, and are not being deleted.
    fn bound(&self, node: &str, holder: &PodUid) -> usize;
}

impl Victim {
    pub fn runs(&self, pods: &impl Pods) -> bool {
        pods.bound(&self.from, &self.pod.uid) > 0
    }
}

impl Plan {
    pub fn is_recent(&self, now: i64) -> bool {
        self.started.is_none_or(|started| now < started + HOUR)
    }

    pub fn is_evicting(&self, pods: &impl Pods) -> bool {
        self.state == State::Open && self.victims.iter().any(|victim| victim.runs(pods))
    }

    fn holds(&self) -> impl Iterator<Item = &Hold> {
        self.hold.iter().chain(self.victims.iter().flat_map(|victim| &victim.hold))
    }

    /// Gives up all its room, and forgets the victims that it has not evicted.
    pub fn close(&mut self, pods: &impl Pods) {
        self.state = if self.hold.take().is_some() { State::Failed } else { State::Done };
        self.victims.retain(|victim| !victim.runs(pods));
        self.victims.iter_mut().for_each(|victim| victim.hold = None);
    }

    fn advance(&mut self, pods: &impl Pods, now: i64) {
        // This replica may not have heard of the pod yet.
        let is_known = self.started.is_none_or(|started| now > started + WATCH_LAG);
        let is_over = |hold: &mut Hold| {
            !pods.waits(&hold.holder) && (is_known || pods.bound(&hold.node, &hold.holder) > 0)
        };
        if self.hold.take_if(is_over).is_some() {
            self.victims.retain(|victim| !victim.runs(pods));
        }
        let is_evicting = self.is_evicting(pods);
        for victim in self.victims.iter_mut().filter(|_| !is_evicting) {
            victim.hold.take_if(|hold| pods.bound(&hold.node, &hold.holder) > hold.besides);
        }
        let has_expired = self.started.is_some_and(|started| now > started + self.patience_seconds);
        if has_expired || (!is_evicting && self.holds().next().is_none()) {
            self.close(pods);
        }
    }

    /// In words, for a reader who may know of the pods of namespaces for which `may_see` holds.
    pub fn story(&self, may_see: impl Fn(&str) -> bool) -> String {
        let name = |pod: &PodName| match may_see(&pod.namespace) {
            true => format!("{}/{}", pod.namespace, pod.name),
            false => "a pod of another namespace".into(),
        };
        let fates =
            self.victims.iter().map(|Victim { pod, from, to, .. }| match (self.reason, to) {
                (_, Some(to)) if to == from => {
                    format!("moves {} to other cards of {to}", name(pod))
                }
                (_, Some(to)) => format!("moves {} from {from} to {to}", name(pod)),
                (Reason::Idle, _) => format!("evicts {}, whose GPU is idle", name(pod)),
                _ => format!("preempts {}, whose priority is lower", name(pod)),
            });
        let fates = Some(Vec::from_iter(fates).join("; ")).filter(|it| !it.is_empty());
        let fates = fates.unwrap_or("holds the room that is being freed".into());
        match &self.pod {
            Some(pod) => {
                format!("to make room for {} on {}, gpuyard {fates}", name(pod), self.node)
            }
            None => format!("to empty {}, gpuyard {fates}", self.node),
        }
    }
}

impl Plans {
    pub fn holds(&self) -> Vec<Hold> {
        self.plans.iter().flat_map(Plan::holds).cloned().collect()
    }

    /// Ends the holds that have been taken up or have run out, and forgets what is old.
    pub fn advance(&mut self, pods: &impl Pods, now: i64) {
        self.version = FORMAT;
        self.plans
            .iter_mut()
            .filter(|plan| plan.state == State::Open)
            .for_each(|plan| plan.advance(pods, now));
        let (mut has_move, mut victims) = (false, 0);
        self.plans.reverse();
        self.plans.retain(|plan| {
            let is_move = plan.reason == Reason::Move && !plan.victims.is_empty();
            let is_last_move = is_move && !std::mem::replace(&mut has_move, true);
            let is_news = plan.state == State::Failed || !plan.victims.is_empty();
            victims += if is_move { 0 } else { plan.victims.len().max(1) };
            plan.state == State::Open
                || is_last_move
                || (is_news && plan.is_recent(now) && (is_move || victims <= MAX_PAST_VICTIMS))
        });
        self.plans.reverse();
    }

    /// Takes on the oldest plan whose victims still run, unless a replica is at it. Gives its place.
    pub fn start(&mut self, pods: &impl Pods, now: i64) -> Option<usize> {
        let is_due = |plan: &Plan| {
            plan.state == State::Open && (plan.started.is_none() || plan.is_evicting(pods))
        };
        let (at, plan) = self.plans.iter_mut().enumerate().find(|(_, plan)| is_due(plan))?;
        plan.started.is_none_or(|started| now > started + TAKEN_OVER_AFTER).then_some(())?;
        plan.started = Some(now);
        Some(at)
    }

    pub fn moves_in_last_hour(&self, now: i64) -> usize {
        self.plans
            .iter()
            .filter(|plan| plan.reason == Reason::Move && plan.is_recent(now))
            .map(|plan| plan.victims.len())
            .sum()
    }

    /// The last plan that made room for the pod, or moved its predecessor to its node.
    pub fn concerning(
        &self,
        uid: &PodUid,
        owner: Option<&PodUid>,
        node: Option<&str>,
    ) -> Option<&Plan> {
        let precedes = |it: &Victim| {
            owner.is_some()
                && it.owner.as_ref() == owner
                && (node.is_none() || it.to.as_deref() == node)
        };
        let names = |plan: &Plan| {
            plan.pod.iter().chain(plan.victims.iter().map(|it| &it.pod)).any(|pod| pod.uid == *uid)
        };
        self.plans.iter().rfind(|plan| names(plan) || plan.victims.iter().any(precedes))
    }
}
