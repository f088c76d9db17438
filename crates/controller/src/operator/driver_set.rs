//! One DaemonSet for each recipe, which runs NVIDIA's driver image on the nodes that have its label.
//!
//! It is never changed, and nothing owns it: a deleted policy must not take drivers from under pods.

use std::collections::BTreeSet;

use gpuyard_api::DRIVER_LABEL;
use gpuyard_core::{
    driver::installer::{ROOT, Recipe, VARIABLE},
    maintenance::plan::Plan,
};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, PostParams},
};
use serde_json::{Value, json};

/// The images' contract: the host's path, the container's if that is another, and the propagation.
const MOUNTS: [(&str, Option<&str>, &str); 9] = [
    ("/run/nvidia", None, "Bidirectional"),
    ("/run/nvidia-fabricmanager", None, "None"),
    ("/run/nvidia-topologyd", None, "None"),
    ("/run/nvidia/driver/lib/firmware", Some("/lib/firmware"), "None"),
    ("/var/log", None, "None"),
    ("/dev/log", None, "None"),
    ("/etc/os-release", Some("/host-etc/os-release"), "None"),
    ("/sys/devices/system", None, "None"),
    ("/sys/module/firmware_class/parameters/path", None, "None"),
];

/// Where RHEL's package manager looks for the host's subscription in a container, and each one's type.
/// A host that gets its packages from its cloud may lack them.
const ENTITLEMENT: [(&str, &str, &str); 3] = [
    ("/etc/pki/entitlement", "/run/secrets/etc-pki-entitlement", "DirectoryOrCreate"),
    ("/etc/yum.repos.d/redhat.repo", "/run/secrets/redhat.repo", "FileOrCreate"),
    ("/etc/rhsm", "/run/secrets/rhsm", "DirectoryOrCreate"),
];

/// Makes those that nodes are bound for, and deletes those that are of no more use.
pub(super) async fn reconcile(client: &Client, release: &str, plan: &Plan) -> kube::Result<()> {
    let drivers = plan.progress.drivers.values();
    if drivers.clone().all(|driver| driver.target().is_none()) {
        return Ok(());
    }
    let sets = Api::<DaemonSet>::default_namespaced(client.clone());
    let existing = sets.list(&ListParams::default().labels(DRIVER_LABEL)).await?;
    let named = drivers.flat_map(|driver| {
        [driver.target(), driver.ordered.as_deref(), driver.assigned.as_deref()]
    });
    let mut needed = BTreeSet::from_iter(named.flatten());
    for set in &existing {
        let is_empty = set.status.as_ref().is_some_and(|status| {
            status.desired_number_scheduled + status.current_number_scheduled == 0
        });
        if !needed.remove(&*set.labels()[DRIVER_LABEL]) && is_empty {
            sets.delete(&set.name_any(), &DeleteParams::default()).await?;
        }
    }
    for (id, recipe) in needed.into_iter().filter_map(|id| plan.recipes.get_key_value(id)) {
        let set = serde_json::from_value(manifest(release, id, recipe))
            .map_err(kube::Error::SerdeError)?;
        sets.create(&PostParams::default(), &set).await?;
    }
    Ok(())
}

fn manifest(
    release: &str,
    id: &str,
    Recipe { image, pull_secrets, env, needs_entitlement }: &Recipe,
) -> Value {
    // The pods go without the release's instance label, by which the metrics' Service selects.
    let labels = json!({ "app.kubernetes.io/name": "gpuyard", "app.kubernetes.io/component": "driver", DRIVER_LABEL: id });
    let fields = [("NODE_NAME", "spec.nodeName"), ("NODE_IP", "status.hostIP")].map(
        |(name, path)| json!({ "name": name, "valueFrom": { "fieldRef": { "fieldPath": path } } }),
    );
    let own = [(VARIABLE, id), ("NVIDIA_VISIBLE_DEVICES", "void")];
    let plain = env
        .iter()
        .map(|(name, value)| (&**name, &**value))
        .chain(own)
        .map(|(name, value)| json!({ "name": name, "value": value }));
    let always = MOUNTS.map(|(host, inside, propagation)| {
        let kind = if host.starts_with("/run") { "DirectoryOrCreate" } else { "" };
        (host, inside.unwrap_or(host), kind, propagation)
    });
    let entitlement = ENTITLEMENT.map(|(host, inside, kind)| (host, inside, kind, "None"));
    let all = always.into_iter().chain(entitlement.into_iter().filter(|_| *needs_entitlement));
    let mount = |(at, (host, inside, kind, propagation)): (usize, (&str, &str, &str, &str))| {
        let name = format!("host-{at}");
        (
            json!({ "name": name, "hostPath": { "path": host, "type": kind } }),
            json!({ "name": name, "mountPath": inside, "mountPropagation": propagation, "readOnly": host.starts_with("/etc") }),
        )
    };
    let (volumes, mounts): (Vec<_>, Vec<_>) = all.enumerate().map(mount).unzip();
    let is_mounted = format!("test / -ef {ROOT}");
    let container = json!({
        "name": "driver", "image": image, "imagePullPolicy": "IfNotPresent",
        "command": ["nvidia-driver"], "args": ["init"],
        "env": Vec::from_iter(plain.chain(fields)),
        "securityContext": { "privileged": true, "seLinuxOptions": { "level": "s0" } },
        "volumeMounts": mounts,
        // A build that takes longer than half an hour has hung.
        "startupProbe": { "exec": { "command": ["sh", "-c", is_mounted] }, "periodSeconds": 5, "timeoutSeconds": 5, "failureThreshold": 360 },
        "terminationMessagePolicy": "FallbackToLogsOnError",
    });
    // The old one must have unloaded its modules before the new one starts.
    let any_driver = json!({ "matchExpressions": [{ "key": DRIVER_LABEL, "operator": "Exists" }] });
    let apart = json!([{ "labelSelector": any_driver, "topologyKey": "kubernetes.io/hostname" }]);
    let pod = json!({
        "nodeSelector": { DRIVER_LABEL: id },
        "affinity": { "podAntiAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": apart } },
        "tolerations": [{ "operator": "Exists" }],
        "priorityClassName": "system-node-critical",
        "hostPID": true,
        "automountServiceAccountToken": false,
        "imagePullSecrets": Vec::from_iter(pull_secrets.iter().map(|name| json!({ "name": name }))),
        "containers": [container],
        "volumes": volumes,
    });
    json!({
        "metadata": { "name": format!("{release}-driver-{id}"), "labels": labels },
        "spec": {
            "selector": { "matchLabels": { DRIVER_LABEL: id } },
            "updateStrategy": { "type": "OnDelete" },
            "template": { "metadata": { "labels": labels }, "spec": pod },
        },
    })
}

#[cfg(test)]
mod tests {
    use gpuyard_core::{driver::installer::Platform, model::policy::DriverPolicy};

    use super::*;

    #[test]
    fn only_an_image_that_builds_on_rhel_gets_the_subscription() {
        let secrets = |os: &str, precompiled| {
            let platform = Platform { os: os.into(), kernel: "5.14.0".into() };
            let recipe =
                Recipe::new(&DriverPolicy { precompiled, ..Default::default() }, &platform);
            let set = manifest("gpuyard", "id", &recipe.unwrap());
            let mounts = set["spec"]["template"]["spec"]["containers"][0]["volumeMounts"]
                .as_array()
                .unwrap();
            let is_secret = |mount: &&Value| {
                mount["mountPath"].as_str().unwrap().starts_with("/run/secrets/")
                    && mount["readOnly"] == true
            };
            mounts.iter().filter(is_secret).count()
        };
        assert_eq!(
            [secrets("rhel9", false), secrets("rhel9", true), secrets("rocky9", false)],
            [3, 0, 0]
        );
    }
}
