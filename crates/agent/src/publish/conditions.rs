//! The Node's two conditions.

use gpuyard_api::{DRIVER_CONDITION, HEALTH_CONDITION};
use gpuyard_core::{
    model::cause::{self, Finding, Severity},
    node::state::NodeState,
};
use k8s_openapi::{
    api::core::v1::NodeCondition, apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp,
};

/// Both conditions, since an apply takes away what it lacks, unless `current` says the same.
pub(super) fn changed(
    state: &NodeState,
    current: &[NodeCondition],
    now: Timestamp,
) -> Option<[NodeCondition; 2]> {
    let (resources, count) =
        (state.observed.driver.as_ref().filter(|_| state.is_examined())?, state.gpus().len());
    let driver = match resources {
        Ok(resources) => Verdict::Fine(
            "DriverReady",
            format!("driver {} has {count} GPU(s)", resources.driver.version),
        ),
        Err(finding) => Verdict::Broken(finding.cause.clone()),
    };
    let fault = state.gpus().iter().find_map(|gpu| state.checkpoint.health.faults.get(&gpu.uuid));
    // A card that NVML has never read has no UUID to keep a fault under.
    let unknown = state
        .node_findings()
        .into_iter()
        .find(|finding| finding.cause == cause::GPU_HARDWARE_INIT_FAILURE.id);
    let health = match (fault, resources) {
        (Some(fault), _) => Verdict::Broken(fault.cause.clone()),
        _ if let Some(finding) = &unknown => Verdict::Broken(finding.cause.clone()),
        (None, Ok(_)) => Verdict::Fine("NoFault", "no GPU has a fault".into()),
        (None, Err(_)) => Verdict::Unknown,
    };
    let wanted = [
        condition(DRIVER_CONDITION, driver, state.node_findings(), current, now),
        condition(
            HEALTH_CONDITION,
            health,
            state.card_findings().chain(unknown).collect(),
            current,
            now,
        ),
    ];
    (!wanted.iter().all(|condition| current.contains(condition))).then_some(wanted)
}

enum Verdict {
    /// All is well, with the reason and the message's start.
    Fine(&'static str, String),
    /// Something is broken, with the cause's id.
    Broken(String),
    Unknown,
}

/// Its times move only with what it says.
fn condition(
    name: &str,
    verdict: Verdict,
    findings: Vec<Finding>,
    current: &[NodeCondition],
    now: Timestamp,
) -> NodeCondition {
    let (status, reason, start) = match verdict {
        Verdict::Fine(reason, start) => ("True", reason.into(), Some(start)),
        Verdict::Broken(cause) => ("False", camel_case(&cause), None),
        Verdict::Unknown => {
            ("Unknown", "DriverNotReady".into(), Some(format!("see {DRIVER_CONDITION}")))
        }
    };
    let told = findings.iter().filter(|finding| finding.severity != Severity::Info);
    let sentences = Vec::from_iter(start.into_iter().chain(told.map(ToString::to_string)));
    let (reason, message) = (Some(reason), Some(sentences.join(". ")));
    let unmoved = current.iter().find(|current| current.type_ == name && current.status == status);
    if let Some(same) =
        unmoved.filter(|current| current.reason == reason && current.message == message)
    {
        return same.clone();
    }
    NodeCondition {
        type_: name.into(),
        status: status.into(),
        reason,
        message,
        last_heartbeat_time: Some(Time(now)),
        last_transition_time: unmoved
            .and_then(|current| current.last_transition_time.clone())
            .or(Some(Time(now))),
    }
}

fn camel_case(id: &str) -> String {
    let words = id.split('-').filter_map(|word| word.split_at_checked(1));
    words.map(|(first, rest)| first.to_uppercase() + rest).collect()
}

#[cfg(test)]
mod tests {
    use gpuyard_core::model::cause::{self, Cause};

    use super::*;

    #[test]
    fn the_condition_is_written_once_and_keeps_its_transition_time() {
        let conditions = |cause: &Cause, current: &[_], second| {
            let mut state = NodeState::default();
            state.observed.driver = Some(Err(cause.found("seen")));
            changed(&state, current, Timestamp::from_second(second).unwrap())
        };
        let first = conditions(&cause::LIBCUDA_MISSING_ON_HOST, &[], 1).unwrap();
        assert_eq!(
            (&*first[0].status, first[0].reason.as_deref()),
            ("False", Some("LibcudaMissingOnHost"))
        );
        assert_eq!(conditions(&cause::LIBCUDA_MISSING_ON_HOST, &first, 2), None);
        let second = conditions(&cause::DRIVER_HUNG, &first, 3).unwrap();
        assert_eq!(second[0].last_transition_time, first[0].last_transition_time);
    }
}
