//! Shares on a node: through NRI on containerd 2, and through the shim on 1.6.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use testbed::{
    cluster::{Cluster, Containerd, Lease, Options},
    run::{Run, wait_for},
};

use crate::{
    enforcement, promises,
    support::{
        AGENTS, ALLOCATABLE, Steps, assert_fails, container, eventually, list, pod_with, workload,
    },
};

const T4_MIB: u64 = 15360 - 448;

fn gib(name: &str, gib: u32) -> Value {
    pod_with(name, json!({ "aliyun.com/gpu-mem": gib }))
}

#[test]
fn through_nri() -> Result<()> {
    let cluster = story("test-nri", Containerd::V2, "NRI")?;
    a_container_waits_for_the_agent(&cluster)?;
    a_container_that_slips_through_is_stopped(&cluster)?;
    enforcement::an_overrun_is_reported_and_evicted(&cluster)?;
    enforcement::launches_are_paced(&cluster)?;
    cluster.end();
    Ok(())
}

#[test]
fn through_the_shim() -> Result<()> {
    story("test-share-shim", Containerd::V1_6, "Shim").map(Lease::end)
}

fn story(name: &str, containerd: Containerd, via: &str) -> Result<Lease> {
    let cluster = Cluster::named(name)?.start(&Options::new(containerd, &["t4*3"]))?;
    cluster.install_for_shares("")?;
    cluster.wait_until("gpunode/node1", "{.status.sharing.via}", via)?;
    assert_eq!(cluster.get("node/node1", r"{.status.allocatable.aliyun\.com/gpu-mem}")?, "42");

    whole_and_shared_pods_mix(&cluster)?;
    enforcement::memory_is_capped(&cluster)?;
    a_pod_that_fits_no_card_waits_and_is_woken(&cluster)?;
    promises::a_new_container_waits_for_the_memory_of_a_deleted_one(&cluster)?;
    forgeries_gain_nothing(&cluster)?;
    grants_survive_restarts(&cluster)?;
    a_job_during_an_agent_rollout_gets_its_card(&cluster)?;
    Ok(cluster)
}

fn whole_and_shared_pods_mix(cluster: &Cluster) -> Result<()> {
    cluster.run_pod(&pod_with("whole", json!({ "nvidia.com/gpu": 1 })))?;
    let groups = [vec!["half-a", "half-b"], vec!["three-a", "three-b", "three-c", "three-d"]];
    let mut cards = cluster.cards_of("whole")?;
    for group in groups {
        let ask = |&name: &&str| {
            if name.starts_with("half") {
                pod_with(name, json!({ "nvidia.com/gpu": 0.5 }))
            } else {
                gib(name, 3)
            }
        };
        cluster.apply(&list(group.iter().map(ask)))?;
        let seen = group
            .iter()
            .map(|name| cluster.running(name).and_then(|()| cluster.cards_of(name)))
            .collect::<Result<Vec<_>>>()?;
        assert!(
            seen[0].len() == 1
                && !cards.contains(&seen[0][0])
                && seen.iter().all(|own| *own == seen[0]),
            "{seen:?}"
        );
        cards.extend(seen[0].clone());
    }
    assert_eq!(cluster.get("node/node1", ALLOCATABLE)?, "1");

    let index = cluster
        .get("gpunode/node1", &format!(r#"{{.status.cards[?(@.uuid=="{}")].index}}"#, cards[2]))?;
    let script = "cuda-client >/dev/null; echo $ALIYUN_COM_GPU_MEM_IDX $ALIYUN_COM_GPU_MEM_CONTAINER $ALIYUN_COM_GPU_MEM_POD $ALIYUN_COM_GPU_MEM_DEV";
    assert_eq!(cluster.in_pod("three-a", script)?, format!("{index} 3 3 3"));

    let words = |command: &str| {
        anyhow::Ok(
            cluster
                .kubectl()
                .words(command)
                .read()?
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(" "),
        )
    };
    eventually("shared 14912/14912 0% default/half-a (7456), default/half-b (7456)", || {
        words("gpuyard status")
    })?;
    eventually("40/42 ---", || words("inspect gpushare"))?;
    assert!(
        words("inspect gpushare")?.ends_with("Allocated/Total GPU Memory In Cluster: 40/42 (95%)")
    );
    assert!(words("inspect gpushare -d")?.contains("Allocated : 40 (95%) Total : 42"));
    let gpus: Value = serde_json::from_str(&cluster.on_node("node1", "gpuyard gpus -o json")?)?;
    let gpu = &gpus["gpus"][index.parse::<usize>()?];
    assert_eq!(
        json!([gpu["reservedMiB"], gpu["grantedMiB"], gpu["freeMiB"]]),
        json!([448, 12288, 2624])
    );
    Ok(())
}

/// The node's totals have room for it all along.
fn a_pod_that_fits_no_card_waits_and_is_woken(cluster: &Cluster) -> Result<()> {
    cluster.apply(&pod_with("large", json!({ "gpuyard.io/gpu-memory": 8000 })))?;
    let events =
        || cluster.get("events --field-selector involvedObject.name=large", "{.items[*].message}");
    eventually("InsufficientResourceOnSingleGPU", events)?;
    assert!(events()?.contains("the largest room left is 2624 MiB"));

    let freed = cluster.cards_of("half-a")?;
    cluster.delete("pod/half-a pod/half-b")?;
    cluster.running("large")?;
    assert_eq!(cluster.cards_of("large")?, freed);
    cluster.delete("pod/large")?;
    cluster.wait_until("node/node1", ALLOCATABLE, "2")
}

fn forgeries_gain_nothing(cluster: &Cluster) -> Result<()> {
    let taken = cluster.cards_of("whole")?;
    let mut pods = [pod_with("no-share", json!({})), gib("self-placed", 1)];
    for pod in &mut pods {
        pod["metadata"]["annotations"] =
            json!({ "gpuyard.io/plan": json!({ "main": taken }).to_string() });
        pod["spec"]["nodeName"] = "node1".into();
        container(pod)["env"] = json!([{ "name": "GPUYARD_SHARE", "value": "requested" }, { "name": "NVIDIA_VISIBLE_DEVICES", "value": "all" }]);
        cluster.run_pod(pod)?;
    }
    assert_eq!(cluster.in_pod("no-share", "find /dev -name 'nvidia*'")?, "");
    // The idle card stands in for a planned one that a whole-GPU pod has.
    let own = cluster.cards_of("self-placed")?;
    assert!(own.len() == 1 && own != taken && own != cluster.cards_of("three-a")?, "{own:?}");
    cluster.delete("pod/no-share pod/self-placed --wait=false")
}

fn restart_container(cluster: &Cluster, pod: &str) {
    // The exec may end with the container.
    _ = cluster.in_pod(pod, "kill 1");
}

fn set_plan(cluster: &Cluster, pod: &str, cards: Value) -> Result<()> {
    let plan = format!("gpuyard.io/plan={}", json!({ "main": cards }));
    cluster.kubectl().args(["annotate", "--overwrite", "pod", pod, &plan]).read().map(drop)
}

fn grants_survive_restarts(cluster: &Cluster) -> Result<()> {
    let cards = cluster.cards_of("three-a")?;
    set_plan(cluster, "three-a", json!(cluster.cards_of("whole")?))?;
    cluster.on_node("node1", "kill -KILL $(cat /run/kubelet.pid)")?;
    cluster.delete("--namespace gpuyard pods --all")?;
    let agent = wait_for("the new agent", || cluster.get(AGENTS, "{.items[0].metadata.uid}"))?;
    cluster.wait_until("gpunode/node1", "{.status.sharing.agent}", &agent)?;

    restart_container(cluster, "three-a");
    cluster.wait_until(
        "pod/three-a",
        "{.status.containerStatuses[0]['restartCount','ready']}",
        "1 true",
    )?;
    assert_eq!(
        [cluster.cards_of("three-a")?, cluster.cards_of("three-b")?],
        [cards.clone(), cards]
    );
    cluster.wait_until(
        "pod/three-b",
        "{.status.containerStatuses[0]['restartCount','ready']}",
        "0 true",
    )
}

pub(crate) fn hold_the_agent(cluster: &Cluster, is_held: bool) -> Result<()> {
    let patch = json!({ "spec": { "template": { "spec": { "nodeSelector": { "held": is_held.then_some("yes") } } } } });
    cluster
        .kubectl()
        .words("--namespace gpuyard patch daemonset gpuyard-agent --patch")
        .arg(patch.to_string())
        .read()?;
    if is_held { cluster.wait_until(AGENTS, "{.items}", "[]") } else { Ok(()) }
}

fn a_job_during_an_agent_rollout_gets_its_card(cluster: &Cluster) -> Result<()> {
    let mut job = gib("job", 1);
    container(&mut job)["command"] = json!(["cuda-client"]);
    hold_the_agent(cluster, true)?;
    wait_for("the webhook", || {
        cluster.kubectl().words("create --dry-run=server -f -").feed(&job.to_string())
    })?;
    cluster.apply(&workload("Job", &job))?;
    eventually("agent is away", || {
        cluster.get("pods --selector app=job", "{.items[*].status.conditions[*].message}")
    })?;
    hold_the_agent(cluster, false)?;
    cluster.wait_until("job/job", "{.status.succeeded}", "1")
}

/// The validator is the agent's child at first, and after a restart the runtime's.
fn a_container_waits_for_the_agent(cluster: &Cluster) -> Result<()> {
    hold_the_agent(cluster, true)?;
    for name in ["early", "late"] {
        let mut pod = gib(name, 1);
        (pod["spec"]["nodeName"], pod["spec"]["restartPolicy"]) = ("node1".into(), "Never".into());
        container(&mut pod)["command"] = json!(["cuda-client"]);
        cluster.apply(&pod)?;
        eventually("has not given this container its share", || {
            cluster.get(&format!("pod/{name}"), "{..waiting.message}")
        })?;
        cluster.on_node("node1", "systemctl restart containerd")?;
    }
    cluster.run_pod(&pod_with("ordinary", json!({})))?;
    hold_the_agent(cluster, false)?;
    cluster.wait_until("pods early late", "{.items[*].status.phase}", "Succeeded Succeeded")?;
    cluster.delete("pod/ordinary --wait=false")
}

fn a_container_that_slips_through_is_stopped(cluster: &Cluster) -> Result<()> {
    let cards = cluster.cards_of("three-b")?;
    hold_the_agent(cluster, true)?;
    cluster.on_node(
        "node1",
        "rm /opt/nri/plugins/90-gpuyard-validator; flock /run/gpuyard/validator-$(cat /run/containerd.pid).lock true",
    )?;
    restart_container(cluster, "three-b");
    cluster.wait_until(
        "pod/three-b",
        "{.status.containerStatuses[0]['restartCount','ready']}",
        "1 true",
    )?;
    // With no validator NRI fails open, so the container runs with none of the driver's files.
    assert_fails(cluster.cards_of("three-b"), "nvidia-smi: not found");

    // Every record of its card but its own folder is lost, or names the idle one.
    let all = cluster.get("gpunode/node1", "{.status.cards[*].uuid}")?;
    let held = [cards.concat(), cluster.cards_of("whole")?.concat()].concat();
    let idle = Vec::from_iter(all.split(' ').filter(|card| !held.contains(card)));
    set_plan(cluster, "three-b", json!(idle))?;
    cluster.delete("gpunode/node1")?;
    cluster
        .on_node("node1", "truncate -s 99 /var/lib/gpuyard/ledger.json /run/gpuyard/ledger.json")?;
    hold_the_agent(cluster, false)?;
    assert_eq!(wait_for("its share", || cluster.cards_of("three-b"))?, cards);

    // The plugin dials again after a restart of the runtime.
    cluster.on_node("node1", "systemctl restart containerd")?;
    cluster.apply(&gib("after", 1))?;
    wait_for("a new share", || cluster.cards_of("after")).map(drop)
}

#[test]
fn sixty_pods_at_once_through_crashes() -> Result<()> {
    let cluster =
        Cluster::named("test-sixty")?.start(&Options::new(Containerd::V2, &["t4*8", "t4*8"]))?;
    cluster.install_for_shares("")?;
    let asks = [
        json!({ "nvidia.com/gpu": 0.25 }),
        json!({ "aliyun.com/gpu-mem": 2 }),
        json!({ "nvidia.com/gpumem": 1500 }),
        json!({ "volcano.sh/gpu-mem.128Mi": 20 }),
    ];
    let limits = |number: usize| {
        if number % 15 == 7 { json!({ "nvidia.com/gpu": 1 }) } else { asks[number % 4].clone() }
    };
    cluster.apply(&list((0..60).map(|number| pod_with(&format!("p{number}"), limits(number)))))?;

    // Creating them may take longer than placing them, so the crashes come while they start.
    let is_ours = |service| {
        format!(
            "for p in /proc/[0-9]*; do grep -qaP '^/usr/bin/gpuyard\\x00{service}' $p/cmdline && kill -KILL ${{p#/proc/}}; done 2>/dev/null; true"
        )
    };
    cluster.on_node("node1", &is_ours("(agent|controller)"))?;
    cluster.on_node("node2", &is_ours("controller"))?;
    ensure!(
        cluster.get("pods", "{.items[*].status.phase}")?.contains("Pending"),
        "the crashes came too late to prove anything"
    );

    for number in 0..60 {
        let name = format!("p{number}");
        wait_for(&format!("{name} to run on the card that the ledger names"), || {
            let granted = cluster.get(
                "gpunodes",
                &format!(r#"{{.items[*].status.grants[?(@.pod=="{name}")].card}}"#),
            )?;
            let log = cluster.kubectl().args(["logs", &name]).read()?;
            ensure!(
                log.ends_with(&format!("(UUID: {granted})")) && log.lines().count() == 1,
                "it has {log:?}, and was granted {granted:?}"
            );
            Ok(())
        })?;
    }
    let mut sold = BTreeMap::<String, u64>::new();
    for node in ["node1", "node2"] {
        let ledger: Value =
            serde_json::from_str(&cluster.on_node(node, "cat /var/lib/gpuyard/ledger.json")?)?;
        for grant in ledger["grants"].as_array().into_iter().flatten() {
            *sold.entry(grant["card"].to_string()).or_default() +=
                grant["share"]["memoryMiB"].as_u64().unwrap_or(T4_MIB);
        }
    }
    assert!(sold.len() > 4 && sold.values().all(|&mib| mib <= T4_MIB), "{sold:?}");
    let restarts = cluster
        .get("--namespace gpuyard pods", "{.items[*].status.containerStatuses[*].restartCount}")?;
    assert_eq!(restarts.split(' ').filter(|&count| count != "0").count(), 3, "{restarts}");
    cluster.end();
    Ok(())
}
