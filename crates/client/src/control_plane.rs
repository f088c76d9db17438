//! Tries gpuyard's webhook and scheduler as a share would meet them.

use anyhow::Result;
use gpuyard_core::{
    diagnosis::explain::explain,
    model::{
        cause::{self, Finding, Severity},
        resource::MILLI,
        version::Version,
    },
    request::admission::SCHEDULER,
};
use k8s_openapi::{
    api::{
        coordination::v1::Lease,
        core::v1::{Pod, Secret, Service},
    },
    jiff::Timestamp,
};
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, PostParams},
};
use serde_json::json;

use crate::Target;

/// The scheduler renews its lease every 2 s. The rest is for a clock that is off.
const LEASE_SECONDS: i64 = 120;
pub const CONTROLLERS: &str =
    "app.kubernetes.io/name=gpuyard,app.kubernetes.io/component=controller";
const SCHEDULER_CONTAINER: &str = "scheduler";

pub fn load(target: &Target) -> Result<Vec<Finding>> {
    crate::block_on(async {
        let client = target.connect().await?;
        check(&client, client.default_namespace()).await
    })
}

/// Creates a share in `namespace` as a dry run. What the caller may not read is taken to be sound.
pub(crate) async fn check(client: &Client, namespace: &str) -> Result<Vec<Finding>> {
    let labelled = ListParams::default().labels("app.kubernetes.io/name=gpuyard");
    let services = Api::<Service>::all(client.clone()).list_metadata(&labelled).await;
    let service = services.into_iter().flatten().find(|it| it.name_any().ends_with("-controller"));
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    let created =
        Api::<Pod>::namespaced(client.clone(), namespace).create(&dry_run, &probe()?).await;

    let (mut troubles, mut findings) = (Vec::new(), Vec::new());
    if let Some((namespace, name)) =
        service.as_ref().and_then(|it| Some((it.namespace()?, it.name_any())))
    {
        let secret =
            Api::<Secret>::namespaced(client.clone(), &namespace).get_metadata_opt(&name).await;
        troubles.extend(
            matches!(secret, Ok(None)).then(|| format!("its Secret {namespace}/{name} is gone")),
        );
        let lease = Api::<Lease>::namespaced(client.clone(), &namespace).get(&name).await;
        let renewed = lease.ok().and_then(|lease| lease.spec?.renew_time);
        let age = renewed.map(|time| Timestamp::now().as_second() - time.0.as_second());
        let age = age.filter(|&age| age > LEASE_SECONDS);
        troubles
            .extend(age.map(|age| format!("its scheduler has not renewed its lease for {age} s")));
        let is_stuck = |pod: &Pod| {
            pod.status
                .iter()
                .flat_map(|it| it.container_statuses.iter().flatten())
                .any(|it| it.name == SCHEDULER_CONTAINER && !it.ready)
        };
        let mut too_new = too_new_schedulers(client, &namespace).await.into_iter();
        findings.extend(too_new.find(|(pod, _)| is_stuck(pod)).map(|(_, finding)| finding));
    }

    match created.map(|pod| pod.spec.and_then(|spec| spec.scheduler_name)) {
        Ok(scheduler) if scheduler.as_deref() == Some(SCHEDULER) => {}
        Ok(_) if service.is_some() => {
            troubles.push("the API server does not call its webhook".into())
        }
        Ok(_) => findings.push(Finding {
            severity: Severity::Info,
            fix: "shares need Kubernetes 1.30, and the chart's controller.enabled".into(),
            ..cause::CONTROLLER_UNAVAILABLE.found("gpuyard's webhook is not installed")
        }),
        Err(kube::Error::Api(refusal)) => {
            if explain(&refusal.message)
                .causes
                .iter()
                .any(|it| it.id == cause::CONTROLLER_UNAVAILABLE.id)
            {
                troubles.push(format!("a share cannot be created: {}", refusal.message));
            } else {
                findings.push(Finding {
                    fix: "run it with a context whose namespace you may create pods in".into(),
                    ..cause::NOT_CHECKED
                        .found(format!("the webhook could not be tried: {}", refusal.message))
                });
            }
        }
        Err(error) => return Err(error.into()),
    }
    findings.extend(
        (!troubles.is_empty()).then(|| cause::CONTROLLER_UNAVAILABLE.found(troubles.join("; "))),
    );
    Ok(findings)
}

/// The controller's pods whose kube-scheduler is newer than the API server. One may wait for ever for a kind of
/// object that the server does not have.
pub async fn too_new_schedulers(client: &Client, namespace: &str) -> Vec<(Pod, Finding)> {
    let minor = |text: &str| {
        let mut numbers = text.strip_prefix('v')?.split(|it: char| !it.is_ascii_digit());
        Some(Version::new(numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
    };
    let Ok(server) = client.apiserver_version().await.map(|it| it.git_version) else {
        return Vec::new();
    };
    let judge = |pod: Pod| {
        let scheduler =
            pod.spec.as_ref()?.containers.iter().find(|it| it.name == SCHEDULER_CONTAINER)?;
        let (_, tag) = scheduler.image.as_ref()?.split('@').next()?.rsplit_once(':')?;
        minor(tag)?.compare(&minor(&server)?).is_gt().then_some(())?;
        let finding = Finding {
        fix: "set the chart's scheduler.image.tag to the cluster's version, or render the chart with that --kube-version".into(),
        ..cause::CONTROLLER_UNAVAILABLE.found(format!("its kube-scheduler {tag} is newer than the API server, {server}"))
    };
        Some((pod, finding))
    };
    let pods = Api::<Pod>::namespaced(client.clone(), namespace)
        .list(&ListParams::default().labels(CONTROLLERS))
        .await;
    pods.into_iter().flatten().filter_map(judge).collect()
}

/// It meets the strictest Pod Security level.
fn probe() -> Result<Pod> {
    let security = json!({
        "runAsNonRoot": true, "allowPrivilegeEscalation": false,
        "capabilities": { "drop": ["ALL"] }, "seccompProfile": { "type": "RuntimeDefault" },
    });
    let limits = json!({ MILLI: "100", "cpu": "100m", "memory": "128Mi" });
    let container = json!({ "name": "main", "image": "none", "securityContext": security, "resources": { "limits": limits } });
    Ok(serde_json::from_value(
        json!({ "metadata": { "generateName": "gpuyard-doctor-" }, "spec": { "containers": [container] } }),
    )?)
}
