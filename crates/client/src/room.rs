//! The plans on their Lease, and what the planner needs to read of the cluster. The controller uses it too.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use gpuyard_core::{
    request::placement::Placement,
    scheduling::room::{
        budgets::Budgets,
        picture::{Picture, Waiter},
        plans::{FORMAT, Plan, Plans},
    },
};
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{PersistentVolume, PersistentVolumeClaim, Pod},
    policy::v1::PodDisruptionBudget,
};
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, PostParams},
};
use serde_json::{from_value, json};

const ANNOTATION: &str = "gpuyard.io/plans";
const LABELS: [(&str, &str); 2] =
    [("app.kubernetes.io/name", "gpuyard"), ("app.kubernetes.io/component", "room")];

/// Plans that cannot be read are taken for none, which only ends their holds.
pub fn read(lease: &Lease) -> Result<Plans> {
    let stored = lease
        .annotations()
        .get(ANNOTATION)
        .and_then(|text| serde_json::from_str::<serde_json::Value>(text).ok())
        .unwrap_or_default();
    ensure!(
        stored["version"].as_u64() <= Some(FORMAT.into()),
        "a newer gpuyard has written the Lease {}; delete it after a downgrade",
        lease.name_any()
    );
    Ok(from_value(stored).unwrap_or(Plans { version: FORMAT, plans: Vec::new() }))
}

/// Writes only over the version that was read. Gives nothing if somebody else has written meanwhile.
pub async fn write(leases: &Api<Lease>, mut lease: Lease, plans: &Plans) -> Result<Option<Lease>> {
    lease.annotations_mut().insert(ANNOTATION.into(), serde_json::to_string(plans)?);
    lease.labels_mut().extend(LABELS.map(|(key, value)| (key.into(), value.into())));
    let written = match lease.resource_version() {
        Some(_) => leases.replace(&lease.name_any(), &PostParams::default(), &lease).await,
        None => leases.create(&PostParams::default(), &lease).await,
    };
    match written {
        Err(kube::Error::Api(status)) if status.code == 409 => Ok(None),
        written => Ok(Some(written?)),
    }
}

/// In any namespace, or for the controller, in its own.
pub(crate) async fn find(client: &Client) -> Result<Lease> {
    let labelled = ListParams::default().labels_from(&LABELS.into_iter().collect());
    let mut found = Api::<Lease>::all(client.clone()).list(&labelled).await;
    if found.is_err() {
        found = Api::default_namespaced(client.clone()).list(&labelled).await;
    }
    found.context("cannot list Leases")?.items.pop().context(
        "gpuyard's Lease for plans is missing; is the controller installed, in this version?",
    )
}

/// None where the caller may not read them.
pub(crate) async fn plans(client: &Client) -> Plans {
    find(client).await.and_then(|lease| read(&lease)).unwrap_or_default()
}

/// Runs `plan` on a thread of its own. Volumes and disruption budgets are read only for the pods that a
/// plan names, and it is then made anew.
pub async fn plan(
    client: &Client,
    mut picture: Picture,
    plan: impl Fn(&mut Picture) -> Vec<Plan> + Clone + Send + 'static,
) -> Result<Vec<Plan>> {
    let (mut namespaces, mut waiters) = (BTreeSet::new(), BTreeSet::new());
    loop {
        let (plan, known) = (plan.clone(), namespaces.len() + waiters.len());
        let plans;
        (plans, picture) =
            tokio::task::spawn_blocking(move || (plan(&mut picture), picture)).await?;
        for victim in plans.iter().flat_map(|plan| &plan.victims) {
            if namespaces.insert(victim.pod.namespace.clone()) {
                read_budgets(client, &victim.pod.namespace, &mut picture.budgets)
                    .await
                    .context("cannot read PodDisruptionBudgets")?;
            }
        }
        for pod in plans.iter().flat_map(|plan| &plan.pod) {
            let has_claims =
                |it: &Waiter| it.pod.request.uid == pod.uid && !it.pod.traits.claims.is_empty();
            if let Some(at) = picture
                .waiting
                .iter()
                .position(has_claims)
                .filter(|_| waiters.insert(pod.uid.clone()))
            {
                match volumes(client, &picture.waiting[at])
                    .await
                    .context("cannot read a pod's volumes")?
                {
                    Some(volumes) => picture.waiting[at].volumes = volumes,
                    None => _ = picture.waiting.remove(at),
                }
            }
        }
        // With no budget and no volume, nothing has been learnt.
        if known == namespaces.len() + waiters.len()
            || (picture.budgets.is_empty() && waiters.is_empty())
        {
            return Ok(plans);
        }
    }
}

async fn read_budgets(client: &Client, namespace: &str, budgets: &mut Budgets) -> Result<()> {
    for budget in Api::<PodDisruptionBudget>::namespaced(client.clone(), namespace)
        .list(&ListParams::default())
        .await?
    {
        let Some(selector) = budget.spec.and_then(|spec| spec.selector) else { continue };
        let covered = ListParams::default().labels_from(&selector.try_into()?);
        let pods =
            Api::<Pod>::namespaced(client.clone(), namespace).list_metadata(&covered).await?;
        let status =
            budget.status.filter(|status| status.observed_generation >= budget.metadata.generation);
        let allowed = status.map_or(0, |status| status.disruptions_allowed);
        budgets.add(
            allowed.try_into().unwrap_or(0),
            pods.iter().filter_map(|pod| Some(pod.uid()?.into())),
        );
    }
    Ok(())
}

/// Nothing for a pod that waits for a volume, and not for room.
async fn volumes(client: &Client, Waiter { pod, .. }: &Waiter) -> Result<Option<Vec<Placement>>> {
    let (claims, mut volumes) = (
        Api::<PersistentVolumeClaim>::namespaced(client.clone(), &pod.request.namespace),
        Vec::new(),
    );
    for name in &pod.traits.claims {
        let Some(claim) = claims.get_opt(name).await? else { return Ok(None) };
        // A claim that waits for its first pod has no provisioner yet.
        let is_stuck = claim.annotations().contains_key("volume.kubernetes.io/storage-provisioner")
            || claim
                .spec
                .as_ref()
                .and_then(|spec| spec.storage_class_name.as_deref())
                .is_none_or(str::is_empty);
        match claim.spec.and_then(|spec| spec.volume_name) {
            Some(name) => {
                let volume =
                    json!(Api::<PersistentVolume>::all(client.clone()).get_opt(&name).await?);
                volumes.extend(
                    from_value(volume["spec"]["nodeAffinity"]["required"].clone())
                        .ok()
                        .map(Placement::of_volume),
                );
            }
            None if is_stuck => return Ok(None),
            None => {}
        }
    }
    Ok(Some(volumes))
}
