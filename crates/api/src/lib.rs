//! What gpuyard says to Kubernetes: custom resources, names and wire types. It decides nothing.

pub mod access;
pub mod dra;
pub mod extender;
pub mod gpu_node;
pub mod gpu_policy;
pub mod gpu_view;
pub mod kubelet;
pub mod node;
pub mod notice;
pub mod nri;
pub mod pod;
pub mod quota;

use std::{error::Error, iter};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;

/// The extended resource of whole cards.
pub const GPU_RESOURCE: &str = gpuyard_core::model::resource::WHOLE;

/// The pod annotation in which a Binding names each container's cards.
pub const PLAN_ANNOTATION: &str = "gpuyard.io/plan";
/// With this pod annotation set to `true`, the pod is evicted when its card turns faulty.
pub const EVICT_ON_FAULT_ANNOTATION: &str = "gpuyard.io/evict-on-fault";
/// Changing this pod annotation makes the scheduler try the pod again.
pub const WAKE_ANNOTATION: &str = "gpuyard.io/woken";

/// The agent's and the controller's.
pub const METRICS_PORT: u16 = 9400;
/// Where on that port an agent gives each card's [`Glance`](gpuyard_core::metrics::Glance), by its UUID.
pub const USAGE_PATH: &str = "/usage";

/// The node condition that says whether the driver works, and if not, why.
pub const DRIVER_CONDITION: &str = "GpuDriverReady";
/// The node condition that says whether every card is free of faults, and if not, why.
pub const HEALTH_CONDITION: &str = "GpusHealthy";
/// The key of the taint on a node that is being drained for a reboot.
pub const REPAIR_TAINT: &str = "gpuyard.io/repair";

pub const DRIVER_LABEL: &str = gpuyard_core::driver::installer::LABEL;

/// Owns the labels and conditions that the agent puts on its Node.
pub const AGENT_MANAGER: &str = "gpuyard-agent";

pub fn crds() -> [CustomResourceDefinition; 3] {
    [gpu_node::GpuNode::crd(), gpu_policy::GpuPolicy::crd(), gpu_view::GpuView::crd()]
}

pub async fn config() -> kube::Result<kube::Config> {
    kube::Config::infer().await.map_err(kube::Error::InferConfig)
}

/// A client without the client's own retries: a disruption budget's refusal would hold the caller for minutes.
pub fn client(mut config: kube::Config) -> kube::Result<kube::Client> {
    config.default_retry = false;
    config.try_into()
}

/// The error and its causes, with a refusal in the API server's own words. kube adds a dump of the whole reply.
pub fn error_text(error: &(dyn Error + 'static)) -> String {
    let causes = || iter::successors(Some(error), |&error| error.source());
    let text = Vec::from_iter(causes().map(ToString::to_string)).join(": ");
    let shortened = causes().find_map(|cause| {
        let kube::Error::Api(status) = cause.downcast_ref()? else { return None };
        Some(format!("{}{}", text.split_once(&cause.to_string())?.0, status.message.trim_end()))
    });
    shortened.unwrap_or(text)
}

#[cfg(test)]
mod tests {
    use std::{env, fs, path::Path};

    use kube::CustomResourceExt;

    use crate::{gpu_node::GpuNode, gpu_policy::GpuPolicy};

    #[test]
    fn a_refusal_is_told_once_in_the_servers_words() {
        let refusal =
            || kube::Error::Api(kube::core::Status::failure("no rights", "Forbidden").boxed());
        let wrapped = kube::runtime::watcher::Error::InitialListFailed(refusal());
        assert_eq!(crate::error_text(&refusal()), "no rights");
        assert_eq!(crate::error_text(&wrapped), "failed to perform initial object list: no rights");
    }

    fn is_written_back<K: serde::Serialize + serde::de::DeserializeOwned>(text: &str) {
        let stored: serde_json::Value = serde_json::from_str(text).unwrap();
        let written = serde_json::json!(serde_json::from_str::<K>(text).unwrap());
        for part in ["spec", "status"] {
            let changes = json_patch::diff(&stored[part], &written[part]).0;
            let is_addition = |change: &_| matches!(change, json_patch::PatchOperation::Add(_));
            assert!(changes.iter().all(is_addition), "{changes:?}");
        }
    }

    #[test]
    fn the_objects_of_the_last_release_are_read_whole() {
        is_written_back::<GpuNode>(include_str!("../../e2e/released/0.2.0/gpunode.json"));
        is_written_back::<GpuPolicy>(include_str!("../../e2e/released/0.2.0/gpupolicy.json"));
    }

    #[test]
    fn the_charts_crds_match_the_types() {
        for crd in super::crds() {
            let name = format!("../../charts/gpuyard/crds/{}.yaml", crd.spec.names.plural);
            let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(name);
            let yaml =
                format!("# Generated from crates/api.\n{}", serde_saphyr::to_string(&crd).unwrap());
            if env::var_os("UPDATE_CRDS").is_some() {
                fs::write(&path, &yaml).unwrap();
            }
            assert_eq!(fs::read_to_string(path).unwrap(), yaml, "run again with UPDATE_CRDS=1");
        }
    }

    #[test]
    fn every_small_integer_has_a_maximum() {
        for crd in [GpuNode::crd(), GpuPolicy::crd()] {
            let text = serde_json::to_string(&crd).unwrap();
            let mut formats = text.split(r#""format":"uint32","#).skip(1).peekable();
            assert!(formats.peek().is_some());
            formats.for_each(|rest| assert!(rest.starts_with(r#""maximum""#), "{rest:.80}"));
        }
    }
}
