//! The shim, CDI and config edits, on real dockerd and containerd.

use anyhow::Result;
use gpuyard_sim::install::Layout;
use serde_json::{Value, json};
use testbed::{
    cluster::{Cluster, Containerd, Lease, Options},
    image,
    run::Run,
    tools,
};

use crate::{
    diagnosis,
    support::{Steps, assert_fails, container, eventually, pod},
};

/// One card with two MIG instances, and one without.
const MIG_MACHINE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/mig.xml");

fn node(cluster: &Cluster, script: &str) -> Result<String> {
    cluster.on_node("node1", script)
}

fn refusal(outcome: Result<String>) -> String {
    outcome.expect_err("it should have failed").to_string()
}

#[test]
fn docker_runs_gpu_containers() -> Result<()> {
    let cluster = Cluster::named("test-docker")?
        .start(&Options { docker: true, ..Options::new(Containerd::V1_7, &[MIG_MACHINE]) })?;
    let run = |options: &str, script: &str| {
        node(
            &cluster,
            &format!(
                "docker run --rm --network none {options} {} sh -ec '{script}'",
                image::WORKLOAD
            ),
        )
    };
    let (second, listing) =
        ("GPU 0: Tesla T4 (UUID: GPU-22222222-2222-2222-2222-222222222222)", "nvidia-smi -L");

    diagnosis::doctor_fixes_the_driver(&cluster)?;
    node(&cluster, "gpuyard runtime configure --engine docker --restart")?;
    assert_eq!(
        run(
            "--runtime=nvidia -e NVIDIA_VISIBLE_DEVICES=1 --read-only --user 1000",
            "cuda-client >/dev/null; nvidia-smi -L"
        )?,
        second
    );
    assert_eq!(
        run("--runtime=nvidia --gpus device=GPU-22222222-2222-2222-2222-222222222222", listing)?,
        second
    );
    assert!(refusal(run("--gpus all", listing)).contains("add --runtime=nvidia"));

    node(&cluster, "gpuyard runtime configure --engine docker --set-as-default --restart")?;
    assert_eq!(run("--gpus all", "nvidia-smi -L | grep -c UUID")?, "4");
    assert_eq!(
        run(
            "-e NVIDIA_VISIBLE_DEVICES=0:1",
            "nvidia-smi -L | grep -c MIG.Device; ls /dev/nvidia-caps"
        )?,
        "1\nnvidia-cap156\nnvidia-cap157"
    );
    assert_eq!(run("-e NVIDIA_VISIBLE_DEVICES=none", "nvidia-smi")?, "Driver Version: 550.163.01");
    let opened = run("--gpus device=1", "mknod /dev/other c 195 1; cat /dev/other 2>&1 || true")?;
    assert!(opened.contains("Operation not permitted"), "{opened}");

    let capped = run(
        "--gpus device=1 --read-only --user 1000 -e GPUYARD_GPU_MEMORY=1g",
        "env -i cuda-client info linear=600",
    )?;
    assert_eq!(capped, "info: 498 of 1024 MiB free\nlinear=600: cuMemAlloc_v2 gave 2");

    let graphics = "load-library libGLX_nvidia.so.0";
    assert_fails(run("--gpus all", graphics), "cannot open shared object file");
    run("--gpus all -e NVIDIA_DRIVER_CAPABILITIES=graphics", graphics)?;
    let too_new = "--gpus all -e 'NVIDIA_REQUIRE_CUDA=cuda>=13.0 brand=geforce,driver>=550'";
    assert!(
        refusal(run(too_new, "true"))
            .contains("asks for cuda>=13.0, but this host has driver 550.163.01 (CUDA 12.4)")
    );
    run(&format!("{too_new} -e NVIDIA_DISABLE_REQUIRE=1"), "true")?;
    run(&too_new.replace("geforce", "nvidia"), "true")?;
    let rhel = format!(
        "docker run --rm --network none --gpus device=1 {} sh -ec 'cuda-client; ld -nostdlib -shared -L/usr/lib64 -lcuda -o /tmp/x'",
        image::WORKLOAD_RHEL
    );
    node(&cluster, &rhel)?;

    node(&cluster, "rm /usr/lib/x86_64-linux-gnu/libcuda.so*")?;
    let error = refusal(run("--gpus all", "true"));
    assert!(
        error.contains(
            "gpuyard: libcuda.so.1 is missing on this host, whose driver is 550.163.01; install"
        ),
        "{error}"
    );
    node(&cluster, "modprobe -r nvidia")?;
    assert_eq!(run("", "echo untouched")?, "untouched");

    node(&cluster, &format!("docker create --name kept {}", image::WORKLOAD))?;
    assert!(
        refusal(node(&cluster, "gpuyard runtime remove --engine docker"))
            .contains("could never start again")
    );
    node(
        &cluster,
        "docker rm kept; gpuyard runtime remove --engine docker --restart
         test -z \"$(find /etc/docker /usr/local/bin -name 'daemon.json*' -o -name nvidia-container-runtime-hook)\"",
    )?;
    assert_eq!(node(&cluster, "docker info --format {{.DefaultRuntime}}")?, "runc");
    cluster.end();
    Ok(())
}

#[test]
fn containerd_1_6_runs_them_through_the_shim() -> Result<()> {
    let cluster = through_the_shim("test-shim-1-6", Containerd::V1_6)?;

    // Its parser takes this with any default, but its CRI plugin only with one of the old type.
    let cri = r#"[plugins."io.containerd.grpc.v1.cri".containerd]"#;
    let old = format!(
        "{cri}\nno_pivot = true\nruntimes.runc.runtime_type = \"io.containerd.runtime.v1.linux\""
    );
    let before = node(
        &cluster,
        &format!(
            "echo '{old}' >>/etc/containerd/config.toml; systemctl restart containerd; cat /etc/containerd/config.toml"
        ),
    )?;
    let error = refusal(node(
        &cluster,
        "gpuyard runtime configure --engine containerd --set-as-default --restart",
    ));
    assert!(
        error.contains("cri failed to load; the change was rolled back, and the engine runs again"),
        "{error}"
    );
    assert_eq!(
        node(&cluster, "ctr plugins ls | grep -q 'cri .* ok'; cat /etc/containerd/config.toml")?,
        before
    );
    cluster.end();
    Ok(())
}

#[test]
fn containerd_2_runs_them_through_the_shim_and_cdi() -> Result<()> {
    let cluster = through_the_shim("test-shim-2", Containerd::V2)?;
    let run = |device: &str, script: &str| {
        node(
            &cluster,
            &format!(
                "ctr --namespace k8s.io run --rm --device nvidia.com/gpu={device} --runc-binary /opt/runc {} cdi sh -ec '{script}'",
                image::WORKLOAD
            ),
        )
    };
    let uuid = cluster.get("gpunode/node1", "{.status.cards[1].uuid}")?;
    let script = "cuda-client >/dev/null; load-library libEGL_nvidia.so.0; nvidia-smi -L";

    // First by the agent's own spec, then by the admin's, which takes its place.
    assert_eq!(run("all", script)?.lines().count(), 2);
    node(&cluster, "gpuyard cdi generate --output /etc/cdi/nvidia.yaml")?;
    eventually("gone", || node(&cluster, "test -e /run/cdi/gpuyard.json || echo gone"))?;
    for name in ["1", &uuid] {
        assert_eq!(run(name, script)?, format!("GPU 0: Tesla T4 (UUID: {uuid})"));
    }

    podman_and_crun_run_them(&cluster)?;

    cluster.install_driver("node1", "590.48.01", Layout::Debian)?;
    node(&cluster, "modprobe -r nvidia; modprobe nvidia")?;
    eventually("Driver Version: 590.48.01", || run("0", "cuda-client; nvidia-smi"))?;
    cluster.end();
    Ok(())
}

fn podman_and_crun_run_them(cluster: &Cluster) -> Result<()> {
    let (folder, image) = (tools::PODMAN.fetch()?, image::WORKLOAD);
    let podman = |script: &str| {
        node(cluster, &format!("export PATH={}/bin:$PATH; {script}", folder.display()))
    };
    // A user namespace needs a /proc and a /sys with nothing mounted over them.
    podman(&format!(
        r#"mkdir -p /etc/containers /run/bare/proc /run/bare/sys
        mount -t proc proc /run/bare/proc; mount -t sysfs sysfs /run/bare/sys
        cp {}/etc/containers/policy.json /etc/containers
        printf '%s\n' 'engine.cgroup_manager = "cgroupfs"' 'engine.events_logger = "none"' \
            'containers.default_ulimits = []' >/etc/containers/containers.conf
        ctr -n k8s.io images export --local /var/lib/image.tar {image}; podman load -i /var/lib/image.tar"#,
        folder.display()
    ))?;
    let run = |options: &str, command: &str| {
        podman(&format!("podman run --rm --network none {options} {image} {command}"))
    };
    // runc 1.1 cannot drop a mount's flags in a user namespace.
    for options in ["--runtime crun", "--runtime /opt/runc --uidmap 0:100000:65536"] {
        let cards = run(&format!("{options} --device nvidia.com/gpu=1"), "cuda-client")?;
        assert_eq!(cards, "CUDA device 0: Tesla T4, 14912 MiB");
    }
    podman(
        "mv /etc/gpuyard/runtime /etc/gpuyard/before; ln -s $(command -v crun) /etc/gpuyard/runtime",
    )?;
    let capped = run(
        "--runtime /usr/local/bin/gpuyard-runtime -e NVIDIA_VISIBLE_DEVICES=1 -e GPUYARD_GPU_MEMORY=1g",
        "cuda-client info",
    )?;
    assert_eq!(capped, "info: 498 of 1024 MiB free");
    node(cluster, "mv /etc/gpuyard/before /etc/gpuyard/runtime").map(drop)
}

fn through_the_shim(name: &str, containerd: Containerd) -> Result<Lease> {
    let cluster = Cluster::named(name)?.start(&Options::new(containerd, &["t4*2"]))?;
    // A runc that only the config knows of.
    let hide = r#"mv /usr/local/bin/runc /opt/runc
        printf '%s\n' 'containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"' \
            'containerd.runtimes.runc.options.BinaryName = "/opt/runc"' >>/etc/containerd/config.toml"#;
    if containerd == Containerd::V2 {
        node(&cluster, hide)?;
    }
    let config = || node(&cluster, "cat /etc/containerd/config.toml");
    let original = config()?;
    node(&cluster, "gpuyard runtime configure --engine containerd --restart")?;
    cluster.apply(&json!({ "apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": { "name": "nvidia" }, "handler": "nvidia" }))?;
    let asking = |name, gpus, devices: &str| -> Value {
        let mut pod = pod(name, gpus);
        pod["spec"]["runtimeClassName"] = "nvidia".into();
        container(&mut pod)["env"] =
            json!([{ "name": "NVIDIA_VISIBLE_DEVICES", "value": devices }]);
        pod
    };

    // With no agent, variables work, as NVIDIA's plugin needs them to. The ordinary runtime is still there.
    cluster.apply(&pod("ordinary", 0))?;
    cluster.apply(&asking("mistaken", 0, "7"))?;
    cluster.run_pod(&asking("before", 0, "1"))?;
    cluster.running("ordinary")?;
    assert_eq!(
        (
            cluster.cards_of("before")?.len(),
            cluster.in_pod("before", "cuda-client")?.lines().count()
        ),
        (1, 1)
    );
    eventually("which is not on this host (it has 0, 1); name a GPU", || {
        cluster.get("pod/mistaken", "{.status.containerStatuses[0]}")
    })?;
    cluster.delete("pods --all")?;

    node(&cluster, "gpuyard runtime configure --engine containerd --set-as-default --restart")?;
    cluster.install_chart("--set controller.enabled=false")?;
    cluster.apply(&asking("greedy", 0, "all"))?;
    cluster.run_pod(&asking("granted", 1, "all"))?;
    cluster.running("greedy")?;
    assert_eq!(cluster.in_pod("greedy", "find /dev /usr -name '*nvidia*'")?, "");
    assert_eq!(cluster.cards_of("granted")?.len(), 1);
    assert_eq!(cluster.get("gpunode/node1", "{.status.findings}")?, "[]");

    node(&cluster, "gpuyard runtime remove --engine containerd --restart")?;
    assert_eq!(config()?, original);
    cluster.kubectl().words("delete pods --all").read()?;
    Ok(cluster)
}
