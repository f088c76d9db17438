//! A ResourceQuota's `requests.nvidia.com/gpu`, held against whole cards and shares together.
//!
//! Kubernetes counts only the whole cards, since an admitted share has other names.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    dialect::Quantities,
    gpu_pod::GpuPod,
    placement::{Hosts, Requirement},
    quantity,
};
use crate::model::id::PodUid;

const KEY: &str = "requests.nvidia.com/gpu";
/// The pod annotation by which the API server knows that the pod must not get past the check.
pub const ANNOTATION: &str = "gpuyard.io/quota";
/// The time for a pod to pass the other webhooks, be stored, and reach every replica's watch.
pub const CLAIM_SECONDS: i64 = 15;

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct QuotaSpec {
    hard: Quantities,
    scopes: Vec<String>,
    scope_selector: ScopeSelector,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct ScopeSelector {
    match_expressions: Vec<Requirement>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Quota {
    pub name: String,
    pub hard_milli: u64,
    /// A quota that also names gpuyard's resources caps shares with those.
    pub counts_shares: bool,
    scopes: Vec<Requirement>,
}

/// A pod that has passed its quotas, and may not have been stored yet. The fields are short, since
/// the claims of a whole burst must fit in one annotation.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    #[serde(rename = "ns")]
    pub namespace: String,
    pod: String,
    pub uid: PodUid,
    milli: u64,
    quotas: Vec<String>,
    /// In seconds since 1970.
    pub until: i64,
}

/// One namespace, at one time.
pub struct Usage<'a> {
    pub pods: Vec<&'a GpuPod>,
    pub claims: Vec<&'a Claim>,
    pub hosts: &'a Hosts,
    pub now: i64,
}

impl Quota {
    /// Nothing for a quota that does not have the key.
    pub fn new(
        name: String,
        QuotaSpec { hard, scopes, scope_selector }: QuotaSpec,
    ) -> Option<Self> {
        let plain = scopes.into_iter().map(|key| Requirement {
            key,
            operator: "Exists".into(),
            values: Vec::new(),
        });
        Some(Self {
            name,
            hard_milli: quantity::milli(hard.get(KEY)?)?,
            counts_shares: !hard.keys().any(|key| key.contains("gpuyard.io/gpu-")),
            scopes: plain.chain(scope_selector.match_expressions).collect(),
        })
    }

    fn covers(&self, GpuPod { class, is_claim, .. }: &GpuPod) -> bool {
        self.scopes.iter().all(|scope| match &*scope.key {
            // Scopes speak of pods alone.
            _ if *is_claim => false,
            "Terminating" => class.has_deadline,
            "NotTerminating" => !class.has_deadline,
            "BestEffort" => class.is_best_effort,
            "NotBestEffort" => !class.is_best_effort,
            "PriorityClass" => scope.is_met_by(class.priority_class.as_deref()),
            _ => false,
        })
    }
}

impl Usage<'_> {
    /// In thousandths of a card.
    pub fn used(&self, quota: &Quota) -> u64 {
        self.by_name(quota).values().sum()
    }

    /// The ResourceClaims that were made of one pod's limits add up.
    fn milli(&self, pod: &GpuPod) -> u64 {
        let is_sibling = |other: &&&GpuPod| {
            other.is_claim
                && other.request.name == pod.request.name
                && other.request.uid != pod.request.uid
        };
        let siblings = self.pods.iter().take_while(|_| pod.is_claim).filter(is_sibling);
        siblings.chain([&pod]).map(|it| it.milli(self.hosts)).sum()
    }

    /// Only one pod can have a name, so a second try at one that something else has refused costs no more.
    fn by_name(&self, quota: &Quota) -> BTreeMap<&str, u64> {
        let counts = |pod: &&&GpuPod| {
            quota.covers(pod)
                && (quota.counts_shares || !pod.is_claim)
                && pod.ends_at.is_none_or(|end| self.now <= end)
        };
        let pods = self.pods.iter().filter(counts).map(|pod| {
            let whole = 1000 * u64::from(pod.request.resources.whole);
            (&pod.request.name, if quota.counts_shares { self.milli(pod) } else { whole })
        });
        let claims = self.claims.iter().filter(|claim| claim.quotas.contains(&quota.name));
        let mut amounts = BTreeMap::<_, u64>::new();
        for (name, milli) in pods.chain(claims.map(|claim| (&claim.pod, claim.milli))) {
            let amount = amounts.entry(&**name).or_default();
            *amount = milli.max(*amount);
        }
        amounts
    }

    /// The claim to store before the pod is admitted, or the refusal in Kubernetes's words.
    pub fn admit(&self, pod: &GpuPod, quotas: &[Quota]) -> Result<Claim, String> {
        let (name, milli) = (&pod.request.name, self.milli(pod));
        let quotas = quotas.iter().filter(|quota| quota.counts_shares && quota.covers(pod));
        for quota in quotas.clone() {
            let mut others = self.by_name(quota);
            others.remove(&**name);
            let used = others.values().sum();
            if milli + used > quota.hard_milli {
                let [requested, used, limited] =
                    [milli, used, quota.hard_milli].map(quantity::format);
                let subject =
                    if pod.is_claim { "the claim".into() } else { format!("pods {name:?}") };
                return Err(format!(
                    "{subject} is forbidden: exceeded quota: {}, requested: {KEY}={requested}, used: {KEY}={used}, limited: {KEY}={limited}",
                    quota.name
                ));
            }
        }
        Ok(Claim {
            namespace: pod.request.namespace.clone(),
            pod: name.clone(),
            uid: pod.request.uid.clone(),
            milli,
            quotas: quotas.map(|quota| quota.name.clone()).collect(),
            until: self.now + CLAIM_SECONDS,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::{
        fixtures::{gpu_pod, shares},
        request::Request,
    };

    fn quota(spec: Value) -> Quota {
        Quota::new("gpus".into(), from_value(spec).unwrap()).unwrap()
    }

    fn half(name: &str) -> GpuPod {
        gpu_pod(name, shares(&[7456]))
    }

    fn admit(
        pod: &GpuPod,
        quota: &Quota,
        pods: &[&GpuPod],
        claims: &[&Claim],
    ) -> Result<Claim, String> {
        let usage =
            Usage { pods: pods.into(), claims: claims.into(), hosts: &Hosts::new(), now: 100 };
        usage.admit(pod, std::slice::from_ref(quota))
    }

    #[test]
    fn whole_cards_shares_and_claims_count_together_and_once() {
        let quota = quota(json!({ "hard": { KEY: "1500m" } }));
        let whole = gpu_pod("whole", Request { whole: 1, ..Request::default() });
        let claim = admit(&half("a"), &quota, &[&whole], &[]).unwrap();
        let refusal = r#"pods "b" is forbidden: exceeded quota: gpus, requested: requests.nvidia.com/gpu=500m, used: requests.nvidia.com/gpu=1500m, limited: requests.nvidia.com/gpu=1500m"#;
        assert_eq!(admit(&half("b"), &quota, &[&whole], &[&claim]).unwrap_err(), refusal);
        assert_eq!(
            admit(&half("b"), &quota, &[&whole, &half("a")], &[&claim]).unwrap_err(),
            refusal
        );
        assert!(admit(&half("a"), &quota, &[&whole], &[&claim]).is_ok());

        let stuck = GpuPod { ends_at: Some(99), ..whole };
        assert!(admit(&half("b"), &quota, &[&stuck], &[&claim]).is_ok());
    }

    #[test]
    fn a_quota_with_gpuyards_names_leaves_shares_to_them() {
        let quota = quota(json!({ "hard": { KEY: "0", "requests.gpuyard.io/gpu-milli": "1k" } }));
        assert_eq!(admit(&half("a"), &quota, &[], &[]).unwrap().quotas, [""; 0]);
    }

    #[test]
    fn scopes_choose_the_pods() {
        let urgent = json!({ "matchExpressions": [{ "scopeName": "PriorityClass", "operator": "In", "values": ["urgent"] }] });
        let quota = quota(
            json!({ "hard": { KEY: "0" }, "scopes": ["Terminating"], "scopeSelector": urgent }),
        );
        for (class, has_deadline, is_refused) in [
            (Some("urgent"), true, true),
            (Some("urgent"), false, false),
            (Some("low"), true, false),
            (None, true, false),
        ] {
            let mut pod = half("a");
            (pod.class.priority_class, pod.class.has_deadline) =
                (class.map(String::from), has_deadline);
            assert_eq!(admit(&pod, &quota, &[], &[]).is_err(), is_refused);
        }
    }
}
