//! The state, as Kubernetes objects show it.

use gpuyard_api::{
    DRIVER_CONDITION,
    gpu_node::{Card, GpuNodeStatus, SharingStatus},
};
use gpuyard_core::{cause::Severity, gpu::Gpu};
use k8s_openapi::{
    api::core::v1::NodeCondition, apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp,
};

use crate::state::State;

pub(super) fn status(state: &State, pod_uid: &str) -> GpuNodeStatus {
    let card = |gpu: &Gpu| Card {
        index: gpu.index,
        uuid: gpu.uuid.clone(),
        name: gpu.name.clone(),
        minor: gpu.minor,
        memory_mib: gpu.memory_mib,
        reserved_mib: gpu.reserved_mib,
        pci: gpu.pci.clone(),
        numa_node: state.numa_node(gpu),
        offer: state.offer(gpu),
    };
    let inventory = state.ledger.inventory.as_ref();
    GpuNodeStatus {
        driver_version: inventory.map(|inventory| inventory.driver_version.clone()),
        cuda_version: inventory.and_then(|inventory| inventory.cuda_version.clone()),
        offered: state.gpus().iter().filter_map(|gpu| state.offer(gpu)).count() as u32,
        sharing: state
            .sharing()
            .and_then(Result::ok)
            .map(|via| SharingStatus { via, agent: pod_uid.into() }),
        cards: state.gpus().iter().map(card).collect(),
        grants: state.ledger.grants.clone(),
        findings: state.findings(),
    }
}

/// The condition to write, unless `current` says the same.
pub(super) fn changed_condition(
    state: &State,
    current: Option<&NodeCondition>,
    now: Timestamp,
) -> Option<NodeCondition> {
    let mut sentences: Vec<_> = state
        .findings()
        .iter()
        .filter(|finding| finding.severity != Severity::Info)
        .map(ToString::to_string)
        .collect();
    let (status, reason) = match state.supply.as_ref()? {
        Ok(supply) => {
            sentences.insert(
                0,
                format!("driver {} has {} GPU(s)", supply.driver.version, state.gpus().len()),
            );
            ("True", "DriverReady".to_owned())
        }
        Err(finding) => ("False", camel_case(&finding.cause)),
    };
    let (reason, message) = (Some(reason), Some(sentences.join(". ")));
    let unmoved = current.filter(|current| current.status == status);
    if unmoved.is_some_and(|current| current.reason == reason && current.message == message) {
        return None;
    }
    Some(NodeCondition {
        type_: DRIVER_CONDITION.into(),
        status: status.into(),
        reason,
        message,
        last_heartbeat_time: Some(Time(now)),
        last_transition_time: unmoved
            .and_then(|current| current.last_transition_time.clone())
            .or(Some(Time(now))),
    })
}

fn camel_case(id: &str) -> String {
    let words = id.split('-').filter_map(|word| word.split_at_checked(1));
    words.map(|(first, rest)| first.to_uppercase() + rest).collect()
}

#[cfg(test)]
mod tests {
    use gpuyard_core::cause::{self, Cause};

    use super::*;

    #[test]
    fn the_condition_is_written_once_and_keeps_its_transition_time() {
        let condition = |cause: &Cause, current, second| {
            let mut state = State::default();
            state.supply = Some(Err(cause.found("seen")));
            changed_condition(&state, current, Timestamp::from_second(second).unwrap())
        };
        let first = condition(&cause::LIBCUDA_MISSING, None, 1).unwrap();
        assert_eq!(
            (&*first.status, first.reason.as_deref()),
            ("False", Some("LibcudaMissingOnHost"))
        );
        assert_eq!(condition(&cause::LIBCUDA_MISSING, Some(&first), 2), None);
        let second = condition(&cause::DRIVER_HUNG, Some(&first), 3).unwrap();
        assert_eq!(second.last_transition_time, first.last_transition_time);
    }
}
