use super::*;
use crate::{fixtures::quantities, request::namespace::Kind};

fn rules(scheduling: &Scheduling) -> Rules<'_> {
    Rules {
        unit: Unit::GiB,
        scheduling,
        serves_gpushare: true,
        constraints: &[],
        quotas: &[],
        queue: None,
        cards: None,
    }
}

fn pod(limits: &str, scheduler: &str) -> Value {
    let resources = json!({ "limits": quantities(limits), "requests": quantities(limits) });
    json!({ "spec": { "schedulerName": scheduler, "containers": [{ "name": "main", "resources": resources }] } })
}

fn admitted(kind: &str, mut object: Value, scheduling: &Scheduling) -> Value {
    let rules = rules(scheduling);
    admit(kind, &mut object, rules).unwrap();
    let once = object.clone();
    admit(kind, &mut object, rules).unwrap();
    assert_eq!(object, once);
    object
}

#[test]
fn a_pod_gets_plain_resources_a_marker_and_a_toleration() {
    let mut expected = pod("cpu=1 gpuyard.io/gpu-milli=500", "gpuyard");
    expected["spec"]["containers"][0]["env"] =
        json!([{ "name": "GPUYARD_SHARE", "value": "requested" }]);
    expected["metadata"]["annotations"]["required-plugins.noderesource.dev/container.main"] =
        r#"["gpuyard"]"#.into();
    expected["spec"]["tolerations"] =
        json!([{ "key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule" }]);
    assert_eq!(
        admitted(
            "Pod",
            pod("cpu=1 nvidia.com/gpu=1000000500", "default-scheduler"),
            &Scheduling::default()
        ),
        expected
    );
}

#[test]
fn a_template_changes_only_in_its_fraction() {
    let job = |limits| json!({ "spec": { "jobTemplate": { "spec": { "template": pod(limits, "volcano") } } } });
    for (before, after) in [
        ("nvidia.com/gpu=500m", "nvidia.com/gpu=1000000500"),
        ("aliyun.com/gpu-mem=3", "aliyun.com/gpu-mem=3"),
    ] {
        assert_eq!(admitted("CronJob", job(before), &Scheduling::default()), job(after));
    }
}

#[test]
fn the_policy_says_which_pods_come_to_our_scheduler() {
    let (usual, switched) = (
        Scheduling::default(),
        Scheduling { whole_gpus: true, replaces: Vec::new(), ..Scheduling::default() },
    );
    let cases = [
        ("nvidia.com/gpumem=1", "hami-scheduler", ["gpuyard", "hami-scheduler"]),
        ("nvidia.com/gpumem=1", "own", ["own", "own"]),
        ("nvidia.com/gpu=1", "", ["", "gpuyard"]),
        ("nvidia.com/gpu=1", "volcano", ["volcano", "volcano"]),
        ("aliyun.com/gpu-mem=1", "", ["", ""]),
    ];
    for (limits, named, expected) in cases {
        assert_eq!(
            [&usual, &switched].map(|policy| {
                admitted("Pod", pod(limits, named), policy)["spec"]["schedulerName"].clone()
            }),
            expected
        );
    }
}

fn limits(pod: &Value) -> String {
    let limits =
        Quantities::deserialize(&pod["spec"]["containers"][0]["resources"]["limits"]).unwrap();
    Vec::from_iter(limits.iter().map(|(name, amount)| format!("{name}={amount}"))).join(" ")
}

/// The admitted pod's limits, or why it is refused.
fn under(kind: Kind, mut pod: Value) -> String {
    let (scheduling, constraints) =
        (Scheduling::default(), &[Constraint { name: "c".into(), kind }]);
    match admit("Pod", &mut pod, Rules { constraints, ..rules(&scheduling) }) {
        Ok(_) => limits(&pod),
        Err(error) => format!("{error:#}"),
    }
}

#[test]
fn a_limit_range_sees_a_share_as_no_whole_card() {
    let half = "gpuyard.io/gpu-milli=500 nvidia.com/gpu=0";
    assert_eq!(under(Kind::Max(1000), pod("nvidia.com/gpu=500m", "")), half);
    assert!(under(Kind::Max(0), pod("nvidia.com/gpu=500m", "")).contains("allows at most 0"));
    let mut defaulted = pod("gpuyard.io/gpu-milli=500 nvidia.com/gpu=1", "");
    assert!(under(Kind::Default, defaulted.clone()).contains("keep one of them"));
    defaulted["metadata"]["annotations"][DEFAULTS_ANNOTATION] =
        "LimitRanger plugin set: cpu request for container main; cpu, nvidia.com/gpu limit for container main".into();
    assert_eq!(under(Kind::Default, defaulted), half);
}

#[test]
fn a_pod_keeps_the_names_that_a_quota_counts() {
    let quota = |key: &str| Kind::of_quota([key.into(), "requests.cpu".into()].iter()).unwrap();
    let hami = || pod("nvidia.com/gpumem=900 nvidia.com/gpucores=5 nvidia.com/priority=1", "");
    assert_eq!(
        under(quota("requests.nvidia.com/gpumem"), hami()),
        "gpuyard.io/gpu-compute=5 gpuyard.io/gpu-memory=900 nvidia.com/gpumem=900"
    );
    assert!(under(quota("limits.nvidia.com/gpumem"), hami()).contains("rename it"));
}

#[test]
fn applying_a_manifest_again_changes_nothing() {
    let merged = |stored: &Value, limits| {
        let mut pod = stored.clone();
        pod["spec"]["schedulerName"] = "volcano".into();
        pod["spec"]["tolerations"] = json!([]);
        let maps = super::quantities(&mut pod["spec"]["containers"][0]);
        maps.for_each(|map| {
            map.extend(quantities(limits).into_iter().map(|(name, it)| (name, it.into())))
        });
        readmit(&mut pod, stored, Unit::GiB).map(|()| pod)
    };
    for limits in
        ["nvidia.com/gpu=250m", "nvidia.com/gpu=2 nvidia.com/gpumem=3k nvidia.com/priority=1"]
    {
        let stored = admitted("Pod", pod(limits, "volcano"), &Scheduling::default());
        assert_eq!(merged(&stored, limits).unwrap(), stored);
        assert!(merged(&stored, "nvidia.com/gpu=300m").is_err());
    }
}

#[test]
fn a_request_that_cannot_work_is_warned_of() {
    let scheduling = Scheduling::default();
    let rules = Rules { cards: Some((Mib(14912), Mib(40000))), ..rules(&scheduling) };
    for (limits, part) in [
        ("gpuyard.io/gpu-memory=4", "main: 4 MiB is too little"),
        ("nvidia.com/gpu=10m", "its 149 MiB is too little"),
        ("gpuyard.io/gpu-memory=40001", "the largest has 40000"),
        ("gpuyard.io/gpu-mem=1024", "does not serve gpuyard.io/gpu-mem,"),
        ("nvidia.com/gpu=1 nvidia.com/priority=0", "has no effect"),
        ("nvidia.com/gpu=100m nvidia.com/gpu.shared=1", ""),
    ] {
        let warnings = admit("Pod", &mut pod(limits, ""), rules).unwrap().concat();
        assert!(warnings.contains(part) && warnings.is_empty() == part.is_empty(), "{warnings}");
    }
}

#[test]
fn a_pod_from_before_gpuyard_is_left_as_it_is() {
    let stored =
        pod("nvidia.com/gpu=1 nvidia.com/gpumem=900 nvidia.com/priority=1", "hami-scheduler");
    let mut updated = stored.clone();
    readmit(&mut updated, &stored, Unit::GiB).unwrap();
    assert_eq!(updated, stored);
}

#[test]
fn whole_cards_become_shares_where_nothing_else_counts_them() {
    let scheduling = Scheduling { whole_gpus_as_shares: true, ..Scheduling::default() };
    let stored = admitted("Pod", pod("nvidia.com/gpu=2", ""), &scheduling);
    assert_eq!(limits(&stored), "gpuyard.io/gpu-cards=2 gpuyard.io/gpu-milli=2000");
    let mut again = pod("nvidia.com/gpu=2", "");
    readmit(&mut again, &stored, Unit::GiB).unwrap();
    assert_eq!(again, stored);
    assert!(readmit(&mut pod("nvidia.com/gpu=1", ""), &stored, Unit::GiB).is_err());

    assert_eq!(
        limits(&admitted("Pod", pod("nvidia.com/gpu=2", "volcano"), &scheduling)),
        "nvidia.com/gpu=2"
    );
    let kind = Kind::of_quota(["requests.nvidia.com/gpu".into()].iter()).unwrap();
    let (mut counted, constraints) =
        (pod("nvidia.com/gpu=2", ""), &[Constraint { name: "c".into(), kind: kind.clone() }]);
    admit("Pod", &mut counted, Rules { constraints, ..rules(&scheduling) }).unwrap();
    assert_eq!(limits(&counted), "nvidia.com/gpu=2");
    assert_eq!(under(kind, pod("nvidia.com/gpu=500m", "")), "gpuyard.io/gpu-milli=500");
}

#[test]
fn a_job_keeps_its_fraction_in_a_form_that_its_queue_can_count() {
    let scheduling = Scheduling::default();
    for (queue, stored) in [
        (None, "nvidia.com/gpu=1000000500"),
        (Some(Counting::Cards), "nvidia.com/gpu=1"),
        (Some(Counting::Thousandths), "gpuyard.io/gpu-milli=500"),
    ] {
        // A CronJob passes on the stored form of its own template.
        for written in ["nvidia.com/gpu=500m", "nvidia.com/gpu=1000000500"] {
            let mut job = json!({ "spec": { "template": pod(written, "") } });
            admit("Job", &mut job, Rules { queue, ..rules(&scheduling) }).unwrap();
            let template = &job["spec"]["template"];
            assert_eq!(limits(template), stored);
            assert_eq!(
                limits(&admitted("Pod", template.clone(), &scheduling)),
                "gpuyard.io/gpu-milli=500"
            );

            let mut applied = job.clone();
            super::quantities(&mut applied["spec"]["template"]["spec"]["containers"][0])
                .for_each(|map| _ = map.insert(WHOLE.into(), "500m".into()));
            for mut update in [job.clone(), applied] {
                admit(
                    "Job",
                    &mut update,
                    Rules { queue: Counting::of_stored(&job), ..rules(&scheduling) },
                )
                .unwrap();
                assert_eq!(update, job);
            }
        }
    }
}

#[test]
fn a_gang_or_a_queue_stays_with_its_scheduler() {
    let scheduling = Scheduling { whole_gpus: true, ..Scheduling::default() };
    let (half, gang) =
        ("nvidia.com/gpu=500m", json!({ "annotations": { "scheduling.k8s.io/group-name": "a" } }));
    let coscheduled = json!({ "labels": { "scheduling.x-k8s.io/pod-group": "a" } });
    for (limits, named, metadata, scheduler, warning) in [
        (half, "volcano", &gang, "volcano", "volcano places this share"),
        (half, "volcano", &json!({}), "gpuyard", "in place of volcano"),
        (half, "", &gang, "gpuyard", ""),
        (half, "", &coscheduled, "", "default-scheduler places this share"),
        ("nvidia.com/gpu=1", "", &coscheduled, "", ""),
    ] {
        let mut pod = pod(limits, named);
        pod["metadata"] = metadata.clone();
        let warnings = admit("Pod", &mut pod, rules(&scheduling)).unwrap().concat();
        assert_eq!(pod["spec"]["schedulerName"], scheduler);
        assert!(
            warnings.contains(warning) && warnings.is_empty() == warning.is_empty(),
            "{warnings}"
        );
    }
}
