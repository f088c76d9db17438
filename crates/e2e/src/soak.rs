//! `cargo xtask soak`: faults under pod churn, judged by what the containers themselves saw.

mod excuses;
mod faults;
mod witness;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use serde_json::{Value, json};
use testbed::{
    cluster::{self, Cluster, Containerd},
    image,
    run::{Run, wait_for},
    step,
};

pub use self::faults::loosen_crds;
use self::{faults::Fault, witness::Life};

const NODES: [&str; 5] = ["node1", "node2", "node3", "node4", "node5"];
const CARDS: [&str; 5] = ["t4*3", "t4*3", "t4*1", "h100*1", "h100*2"];
/// The kinds of pod whose names start with this go to node3, which offers its card through DRA.
const DRA: &str = "dra";
/// Likewise for node4, which makes MIG instances on demand. The profile follows.
const MIG: &str = "mig-";
/// These two kinds go to node5. Its first card has a MIG layout, and its second is time-sliced.
const LAYOUT: &str = "layout";
const SLICED: &str = "sliced";
const SLICES: u64 = 2;
/// Each kind of pod, its replicas and its thousandths of a card. They ask for more than there is.
const KINDS: [(&str, u32, u64); 12] = [
    ("one", 2, 1000),
    ("two", 1, 2000),
    ("half", 3, 500),
    ("third", 4, 300),
    ("plain", 1, 0),
    ("dra-half", 2, 500),
    ("dra-third", 2, 300),
    ("mig-1g-10gb", 2, 125),
    ("mig-2g-20gb", 2, 250),
    ("mig-3g-40gb", 1, 500),
    (LAYOUT, 3, 500),
    (SLICED, 3, 1000 / SLICES),
];
const CHURN_EVERY: Duration = Duration::from_millis(2500);
/// So many overlap, and then the cluster must start a container again.
const FAULTS_A_NODE: usize = 6;
/// A fault may miss a victim that another has just taken away, but not so often in a row.
const MAX_MISSES: usize = 50;
/// Every optional feature that acts on pods. The soak's pods are all idle, and a restart of the agent starts their count again.
const FEATURES: &str = "--set policy.scheduling.autoscaler=true,policy.scheduling.defragment=true \
    --set policy.sharing.evictOverruns=true,policy.health.remediation=Reboot \
    --set policy.idlePods.warnAfterSeconds=10,policy.idlePods.graceSeconds=1,policy.idlePods.evict=true";

#[derive(Clone, Copy, clap::Args)]
pub struct Options {
    #[arg(long, default_value_t = 500)]
    pub faults: usize,
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// Use the default policy, and leave out the quota and the nodes with DRA, MIG and time-slicing
    #[arg(long)]
    pub plain: bool,
}

pub fn run(name: &str, Options { faults, seed, plain }: Options) -> Result<()> {
    let nodes = if plain { &NODES[..2] } else { &NODES };
    let options = cluster::Options {
        dra: !plain,
        ..cluster::Options::new(Containerd::V2, &CARDS[..nodes.len()])
    };
    let cluster = Cluster::named(name)?.start(&options)?;
    faults::prepare(&cluster, nodes)?;
    cluster.install_for_shares(&if plain { String::new() } else { all_features() })?;
    loosen_crds(&cluster)?;
    let kubectl = |words: &str| cluster.kubectl().words(words).read();
    if !plain {
        // It is generous, so that each pod is checked and the cards stay full.
        kubectl("create quota gpus --hard requests.nvidia.com/gpu=20")?;
        // This node joins its pool only now, since the install waits for whole cards.
        kubectl(&format!("label node {} pool={LAYOUT}", NODES[4]))?;
        offers_instances_and_replicas(&cluster)?;
    }
    let kinds = KINDS.into_iter().filter(|kind| {
        !(plain && [DRA, MIG, LAYOUT, SLICED].iter().any(|start| kind.0.starts_with(start)))
    });
    cluster.kubectl().words("apply -f -").feed(
&json!({ "apiVersion": "v1", "kind": "List", "items": Vec::from_iter(kinds.map(workload)) }).to_string(),
)?;

    let (mut random, is_over) = (Rng::with_seed(seed), AtomicBool::new(false));
    let churn_random = random.fork();
    let (dealt, ended) = thread::scope(|scope| {
        let churner = scope.spawn(|| churn(&cluster, churn_random, &is_over));
        let dealt = deal(&cluster, nodes, faults, &mut random);
        is_over.store(true, Relaxed);
        (dealt, churner.join())
    });
    let (dealt, deleted) = (dealt?, ended.ok().context("the churn has panicked")?);

    step("waiting for the cluster to converge");
    wait_for("the policy", || kubectl("wait gpupolicy/default --for condition=NodesReady"))?;
    wait_for("the ledgers to agree with the containers", || agree(&cluster))?;
    let lives = witness::lives(&cluster)?;
    witness::judge(&lives)?;
    kubectl("delete replicasets --all --cascade=foreground")?;
    wait_for("the grants to end", || {
        let left = grants(&cluster)?;
        ensure!(left.is_empty(), "these are left: {left:?}");
        Ok(())
    })?;
    cluster.wait_until("gpunodes", "{..offered}", if plain { "3 3" } else { "3 3 1 1 2" })?;
    if !plain {
        offers_instances_and_replicas(&cluster)?;
        let reservations =
            "--namespace gpuyard pods --selector app.kubernetes.io/component=reservation";
        cluster.wait_until(reservations, "{.items}", "[]")?;
        wait_for("the claims' files to go", || {
            cluster.shell(NODES[2], "! ls /run/gpuyard/claims/* && ! ls /run/cdi/*claim*")
        })?;
    }
    cluster.wait_until("nodes node1 node2", r"{..allocatable.nvidia\.com/gpu}", "3 3")?;
    println!("{faults} faults: {dealt:?}");
    println!(
        "{} containers ran: {:?}. Each had its own cards and its cap, and no card was oversold or leaked.",
        lives.len(),
        witness::by_kind(&lives)
    );
    explain_stops(&cluster, &lives, &deleted)?;
    cluster.end();
    Ok(())
}

/// The arguments for Helm.
fn all_features() -> String {
    let pools = json!([
        { "name": DRA, "nodeSelector": selector(DRA), "dra": true },
        { "name": "mig", "nodeSelector": selector(MIG), "migStrategy": "on-demand" },
        {
            "name": LAYOUT, "nodeSelector": selector(LAYOUT), "migStrategy": "mixed", "migLayout": LAYOUT,
            "timeSlicing": { "renameByDefault": true, "resources": [{ "replicas": SLICES, "cards": [1] }] },
        },
    ]);
    let layout = json!([{ "cards": [0], "enabled": true, "instances": { "3g.40gb": 2 } }]);
    format!(
        "{FEATURES} --set-json policy.pools={pools} --set-json policy.mig.layouts.{LAYOUT}={layout}"
    )
}

fn offers_instances_and_replicas(cluster: &Cluster) -> Result<()> {
    let counts =
        r"{..allocatable.nvidia\.com/mig-3g\.40gb} {..allocatable.nvidia\.com/gpu\.shared}";
    cluster.wait_until(&format!("node/{}", NODES[4]), counts, &format!("2 {SLICES}"))
}

/// Fails for a container that has stopped with no known cause.
fn explain_stops(cluster: &Cluster, lives: &[Life], deleted: &BTreeMap<String, f64>) -> Result<()> {
    let mut stopped = witness::stopped(lives, deleted);
    let mut excuse =
        |has_cause: &dyn Fn(&Life) -> bool| stopped.extract_if(.., |life| has_cause(life)).count();
    let is_last =
        |life: &Life| !lives.iter().any(|other| other.pod == life.pod && other.first > life.first);

    let evicted = excuses::evicted(cluster)?;
    let count = excuse(&|life| evicted.contains(&life.pod) && is_last(life));
    println!("gpuyard evicted {count} running pods to make room.");
    let refused = excuses::refused(cluster);
    let count = excuse(&|life| refused.contains(&life.pod));
    println!(
        "A kubelet failed {} pods with the device plugin's devices at admission, {count} of them while they ran.",
        refused.len()
    );
    let starts = excuses::half_starts(cluster)?;
    let count = excuse(&|life| {
        starts.iter().any(|(pod, at)| *pod == life.pod && life.ended_with_start(*at))
    });
    println!("containerd ended {count} containers whose start a fault had cut short.");
    ensure!(stopped.is_empty(), "running containers were stopped: {stopped:?}");
    Ok(())
}

fn selector(kind: &str) -> Value {
    match kind {
        _ if kind.starts_with(DRA) => json!({ "kubernetes.io/hostname": NODES[2] }),
        _ if kind.starts_with(MIG) => json!({ "kubernetes.io/hostname": NODES[3] }),
        LAYOUT | SLICED => json!({ "pool": LAYOUT }),
        _ => json!({ "nvidia.com/gpu.product": "Tesla-T4" }),
    }
}

fn workload((kind, replicas, milli): (&str, u32, u64)) -> Value {
    let limits = match kind.strip_prefix(MIG) {
        Some(profile) => json!({ format!("gpuyard.io/mig-{}", profile.replace('-', ".")): 1 }),
        None if kind == LAYOUT => json!({ "nvidia.com/mig-3g.40gb": 1 }),
        None if kind == SLICED => json!({ "nvidia.com/gpu.shared": 1 }),
        None if milli == 0 => json!({}),
        None => json!({ "nvidia.com/gpu": format!("{milli}m") }),
    };
    let container = json!({
        "name": "main", "image": image::WORKLOAD, "command": ["sh", "-c", include_str!("soak/witness.sh")],
        "resources": { "limits": limits },
        "env": [{ "name": "NVIDIA_VISIBLE_DEVICES", "value": "all" }],
        "volumeMounts": [{ "name": "out", "mountPath": "/out" }],
    });
    let spec = json!({ "nodeSelector": selector(kind), "containers": [container], "volumes": [{ "name": "out", "hostPath": { "path": witness::FOLDER } }] });
    let (labels, metadata) = (json!({ "app": kind }), json!({ "name": kind }));
    let template = json!({ "metadata": { "labels": labels }, "spec": spec });
    json!({ "apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": metadata, "spec": { "replicas": replicas, "selector": { "matchLabels": labels }, "template": template } })
}

/// Returns when it first tried to delete each pod.
fn churn(cluster: &Cluster, mut random: Rng, is_over: &AtomicBool) -> BTreeMap<String, f64> {
    let mut deleted = BTreeMap::new();
    while !is_over.load(Relaxed) {
        thread::sleep(CHURN_EVERY);
        let running = cluster
            .get(
                "pods --request-timeout 3s --field-selector status.phase=Running",
                "{.items[*].metadata.name}",
            )
            .unwrap_or_default();
        if let Some(pod) = random.choice(Vec::from_iter(running.split_whitespace())) {
            deleted.entry(pod.to_owned()).or_insert(witness::now().unwrap_or(f64::MAX));
            _ = cluster
                .kubectl()
                .words("delete pod --wait=false --request-timeout 3s")
                .arg(pod)
                .read();
        }
    }
    deleted
}

/// Only the faults that find their victim count.
fn deal(
    cluster: &Cluster,
    nodes: &[&str],
    count: usize,
    random: &mut Rng,
) -> Result<BTreeMap<Fault, usize>> {
    let (mut dealt, mut misses) = (BTreeMap::new(), BTreeMap::<_, usize>::new());
    while let left @ 1.. = count - dealt.values().sum::<usize>() {
        let before = witness::count(cluster)?;
        wait_for("a GPU container to start", || {
            ensure!(witness::count(cluster)? > before, "none has");
            Ok(())
        })?;
        if let Ok(grants) = grants(cluster) {
            let lives = witness::lives(cluster)?;
            witness::hold_to(&grants, &lives, witness::now()?)?;
            witness::all_served(&lives)?;
        }
        all_have_claims(cluster)?;
        let mut batch = faults::batch(left.min(FAULTS_A_NODE * nodes.len()), nodes, &dealt, random);
        step(format!("{batch:?}, {left} to go"));
        for (fault, outcome) in strike(cluster, nodes, &batch, random) {
            let misses = misses.entry(fault).or_default();
            match outcome {
                Ok(()) => {
                    *dealt.entry(fault).or_default() += 1;
                    *misses = 0;
                }
                Err(_) if *misses < MAX_MISSES => *misses += 1,
                Err(error) => return Err(error.context(format!("{fault:?} finds no victim"))),
            }
        }
        // The objects are mended last, so that the nodes come back to unreadable ones.
        batch.sort();
        batch.iter().try_for_each(|(fault, node)| fault.lift(cluster, node))?;
    }
    Ok(dealt)
}

/// Deals each node its faults in turn, and all nodes at once.
fn strike(
    cluster: &Cluster,
    nodes: &[&str],
    batch: &[(Fault, &str)],
    random: &mut Rng,
) -> Vec<(Fault, Result<()>)> {
    let (sender, outcomes) = mpsc::channel();
    thread::scope(|scope| {
        for &node in nodes {
            let (mut random, sender) = (random.fork(), &sender);
            scope.spawn(move || {
                for &(fault, _) in batch.iter().filter(|(_, target)| *target == node) {
                    let outcome = fault.deal(cluster, node).map(drop);
                    if outcome.is_ok() {
                        // The gap is part of the fault: it decides what the next one interrupts.
                        thread::sleep(Duration::from_millis(random.u64(..600)));
                    }
                    _ = sender.send((fault, outcome));
                }
            });
        }
    });
    outcomes.try_iter().collect()
}

/// A pod for the node with DRA that has got no claim would wait for good, and leave that node untried.
fn all_have_claims(cluster: &Cluster) -> Result<()> {
    let each = r#"{range .items[*]}{.metadata.name}={.spec.resourceClaims[*].name} {end}"#;
    let pods = cluster.get("pods --request-timeout 3s", each).unwrap_or_default();
    let bare = pods.split(' ').find(|pod| pod.starts_with(DRA) && pod.ends_with('='));
    ensure!(bare.is_none(), "a pod has got no claim: {bare:?}");
    Ok(())
}

/// Each pod with each of its cards. kubectl's JSONPath would stop at the first node that has none.
fn grants(cluster: &Cluster) -> Result<BTreeSet<(String, String)>> {
    let listed = cluster.kubectl().words("get gpunodes --request-timeout 3s -o json").read()?;
    let listed: Value = serde_json::from_str(&listed)?;
    let nodes = listed["items"].as_array().context("kubectl gave no list")?;
    let grants = nodes.iter().filter_map(|node| node["status"]["grants"].as_array()).flatten();
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    Ok(grants.map(|grant| (text(&grant["pod"]), text(&grant["card"]))).collect())
}

/// Every pod on a node has a living container, which sees just the cards that the ledger has for it.
fn agree(cluster: &Cluster) -> Result<()> {
    let (lives, now) = (witness::lives(cluster)?, witness::now()?);
    let living = lives.iter().filter(|life| life.is_alive(now));
    let seen = BTreeSet::from_iter(living.clone().flat_map(|Life { pod, cards, .. }| {
        cards.keys().map(move |card| (pod.clone(), card.clone()))
    }));
    let granted = grants(cluster)?;
    ensure!(granted == seen, "granted: {granted:?}\nseen: {seen:?}");
    let placed = cluster.get(
        "pods --field-selector spec.nodeName!=,status.phase!=Failed,status.phase!=Succeeded",
        "{.items[*].metadata.name}",
    )?;
    let stuck = placed
        .split(' ')
        .find(|pod| !living.clone().any(|life| life.pod == *pod && life.is_served()));
    ensure!(stuck.is_none(), "{stuck:?} does not run with its GPU");
    Ok(())
}
