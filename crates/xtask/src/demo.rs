//! `cargo xtask demo`: a cluster, the chart, the example, and what came of it.

use anyhow::{Result, ensure};
use testbed::{
    cluster::{Cluster, Containerd, Options},
    run::{Run, wait_for},
    step, workspace,
};

pub(crate) fn run(keep: bool) -> Result<()> {
    let options = Options { with_cuda_images: true, ..Options::new(Containerd::V2, &["t4*4"]) };
    let cluster = Cluster::chosen()?.start(&options)?;
    cluster.install_for_shares("")?;
    let show = |words: &str| {
        println!("\n$ kubectl {words}");
        cluster.kubectl().words(words).current_dir(workspace()).run()
    };

    show("get gpunodes")?;
    show(
        r"get nodes -o custom-columns=NAME:.metadata.name,CAPACITY:.status.capacity.nvidia\.com/gpu,ALLOCATABLE:.status.allocatable.nvidia\.com/gpu",
    )?;
    println!("\n$ kubectl label node node1 --list | grep nvidia.com");
    let labels = cluster.kubectl().words("label node node1 --list").read()?;
    let mut labels: Vec<_> = labels.lines().filter(|label| label.contains("nvidia.com")).collect();
    labels.sort_unstable();
    println!("{}", labels.join("\n"));

    show("apply -f examples/whole-gpu.yaml")?;
    let logs = "logs deployment/whole-gpu";
    wait_for("the pod to list its GPU", || {
        let output = cluster.kubectl().words(logs).read()?;
        ensure!(output.starts_with("GPU 0") && output.lines().count() == 1, "it says {output:?}");
        Ok(())
    })?;
    show(logs)?;

    // One after the other, so that each kind gets a card to itself and the table is easy to read.
    for app in ["half", "notebook"] {
        show(&format!("apply -f examples/shared-gpu.yaml --selector app={app}"))?;
        cluster.kubectl().words("rollout status --timeout 3m deployment").arg(app).read()?;
    }
    // A notebook sees a card of 3 GiB. What it is refused is still there for the next.
    let notebooks = cluster.get("pods --selector app=notebook", "{.items[*].metadata.name}")?;
    for (pod, steps) in notebooks.split(' ').zip(["info linear=2048 linear=2048", "linear=2048"]) {
        show(&format!("exec {pod} -- cuda-client {steps}"))?;
    }
    println!(
        "\nThis image is laid out like vLLM's, with an older libcuda in its cache. It gets the host's:"
    );
    for pod in ["vllm-whole", "vllm-shared"] {
        show(&format!("apply -f examples/cuda-compat.yaml --selector app={pod}"))?;
        cluster.wait_until(&format!("pod/{pod}"), "{.status.phase}", "Succeeded")?;
        show(&format!("logs {pod}"))?;
    }
    show("delete -f examples/cuda-compat.yaml")?;
    show("apply -f examples/too-large.yaml")?;
    let reason = wait_for("the large pod to be refused", || {
        let message = cluster.get("pod/too-large", "{.status.conditions[0].message}")?;
        ensure!(message.contains("InsufficientResourceOnSingleGPU"), "it says {message:?}");
        Ok(message)
    })?;
    println!("It stays Pending: {reason}");
    show("gpuyard status")?;

    println!("\n$ cargo xtask cluster fault node1 3 xid=79");
    cluster.fault("node1", "3", "xid=79")?;
    cluster.wait_until("gpunode/node1", "{.status.cards[3].fault.cure}", "Reboot")?;
    show("gpuyard status")?;

    let missing = "mkdir /run/away; mv /usr/lib/x86_64-linux-gnu/libcuda.so* /run/away";
    println!("\nnode1$ {missing}\nnode1$ nvidia-smi -L; gpuyard doctor");
    cluster.fault("node1", "3", "clear")?;
    let on_node = |script: &str| cluster.on("node1")?.args(["sh", "-c", script]).run();
    on_node(&format!("{missing}; nvidia-smi -L; ! gpuyard doctor"))?;
    let driver = r#"{.status.conditions[?(@.type=="GpuDriverReady")].reason}"#;
    cluster.wait_until("node/node1", driver, "LibcudaMissingOnHost")?;
    show("get gpunodes")?;
    println!("\nWith the library back, the node serves again by itself:");
    on_node("mv /run/away/* /usr/lib/x86_64-linux-gnu")?;
    cluster.wait_until("gpunode/node1", "{.status.offered}", "3")?;
    show("get gpunodes")?;

    println!();
    if !keep {
        step("taking the cluster down; --keep leaves it up");
        cluster.end();
        return Ok(());
    }
    step(
        "the cluster stays up: use `cargo xtask cluster kubectl …` or `cargo xtask cluster ui`, and `cargo xtask cluster down` to end it",
    );
    cluster.keep()
}
