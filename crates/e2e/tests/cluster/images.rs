//! Images as people have them, under each way in which a container gets its GPU.

use anyhow::Result;
use gpuyard_sim::machine::DEFAULT_DRIVER;
use serde_json::{Value, json};
use testbed::{
    cluster::{Cluster, Containerd, Options},
    image::{CUDA, CUDA_RHEL, NEWER_DRIVER, PAUSE, VLLM},
};

use crate::support::{Steps, container, eventually, list, pod_with};

/// Runs CUDA, and prints the versions of the libraries that the loader finds and that `ldconfig -p` lists first.
const VERSIONS: &str = r#"cuda-client >/dev/null
    listed=$(ldconfig -p | grep -m1 libcuda.so.1 | sed "s/.*=> //")
    library-version libcuda.so.1 libnvidia-ptxjitcompiler.so.1; tail -c 32 $listed"#;
/// As [`VERSIONS`], with nothing but the cache to go by.
const BY_CACHE: &str = r#"/sbin/ldconfig -p | grep -q libnvidia-ml.so.1
    env -i /usr/bin/library-version libcuda.so.1"#;
/// Prints the profile's mask, and why `/dev/dri` does not open: no driver stands behind the nodes.
const GRAPHICS: &str = r#"grep -o "0x[0-9a-f]*" /etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf
    cat /dev/dri/render* /dev/dri/by-path/* 2>&1 | sed "s/.*: //""#;
const MASKED: &str = r#"cat /proc/driver/nvidia/params; echo 2>/dev/null >>/proc/driver/nvidia/params || ls /proc/fs | grep -c params || true"#;

#[track_caller]
fn check_versions(output: &str, version: &str) {
    assert_eq!(Vec::from_iter(output.split_whitespace()), [version; 3]);
}

#[track_caller]
fn check_graphics(output: &str, minor: u32) {
    assert_eq!(output, format!("{:#x}{}", 1 << minor, "\nNo such device or address".repeat(3)));
}

/// With a read-only root and another user than root, the hook cannot write the cache.
fn confined(name: &str, image: &str, limits: Value) -> Value {
    let mut pod = pod_with(name, limits);
    container(&mut pod)["image"] = image.into();
    pod["spec"]["securityContext"] =
        json!({ "runAsUser": 1000, "seccompProfile": { "type": "RuntimeDefault" } });
    pod
}

/// The simulated kernel has no part in a container's own `/proc`, so a wrapper around runc adds it.
fn show_parameters_in_containers(cluster: &Cluster) -> Result<()> {
    let wrapper = r#"#!/bin/sh
        /opt/runc "$@" || exit
        case " $* " in *" create "*) ;; *) exit ;; esac
        while [ "$1" != --pid-file ]; do shift; done
        nsenter --mount --target "$(cat "$2")" /usr/bin/busybox sh -c "mount -t tmpfs none /proc/driver
            mkdir /proc/driver/nvidia; echo ModifyDeviceFiles: 1 >/proc/driver/nvidia/params" 2>/dev/null || true"#;
    let script = format!(
        "cd /usr/local/bin; cp -L runc /opt; echo '{wrapper}' >new; chmod +x new; mv new runc"
    );
    cluster.on_node("node1", &script).map(drop)
}

/// On a node with four T4s, and NRI or the shim. The next node has a GeForce.
fn pods_find_the_right_driver(cluster: &Cluster) -> Result<()> {
    show_parameters_in_containers(cluster)?;
    let (whole, share) = (json!({ "nvidia.com/gpu": 1 }), json!({ "gpuyard.io/gpu-memory": 1024 }));
    let mut pods = [
        confined("whole", VLLM, whole.clone()),
        confined("shared", VLLM, share.clone()),
        confined("newer", CUDA, share.clone()),
        confined("newer-rhel", CUDA_RHEL, share.clone()),
        confined("no-libc", PAUSE, share),
        confined("root", VLLM, whole.clone()),
        confined("root-newer", CUDA, whole),
    ];
    for pod in &mut pods {
        pod["spec"]["nodeSelector"] = json!({ "kubernetes.io/hostname": "node1" });
    }
    for pod in &mut pods[5..] {
        (pod["spec"]["securityContext"], container(pod)["securityContext"]) =
            (json!({}), json!({}));
    }
    pods[0]["spec"]["volumes"] = json!([{ "name": "own", "emptyDir": {} }]);
    container(&mut pods[0])["volumeMounts"] =
        json!([{ "name": "own", "mountPath": "/etc/ld.so.conf.d", "readOnly": true }]);
    // Whole cards first, so that no share races them for one.
    for index in [0, 5, 6] {
        cluster.run_pod(&pods[index])?;
    }
    cluster.apply(&list(pods))?;
    for (pod, version) in [
        ("whole", DEFAULT_DRIVER),
        ("shared", DEFAULT_DRIVER),
        ("root", DEFAULT_DRIVER),
        ("newer", NEWER_DRIVER),
        ("newer-rhel", NEWER_DRIVER),
        ("root-newer", NEWER_DRIVER),
    ] {
        // Its first command runs after the hook, which a quick exec need not.
        eventually("GPU 0", || cluster.logs(pod))?;
        check_versions(&cluster.in_pod(pod, VERSIONS)?, version);
        assert_eq!(cluster.in_pod(pod, MASKED)?, "ModifyDeviceFiles: 0\n0", "{pod}");
        if pod.starts_with("root") {
            // As `apt install` does.
            assert_eq!(
                cluster.in_pod(pod, &format!("{BY_CACHE}; ldconfig 2>&1; {BY_CACHE}"))?,
                [version; 2].join("\n")
            );
        } else {
            let minor =
                cluster.in_pod(pod, "ls /dev | sed -n 's/^nvidia\\([0-9]\\)/\\1/p'")?.parse()?;
            check_graphics(&cluster.in_pod(pod, GRAPHICS)?, minor);
        }
    }
    assert_eq!(cluster.in_pod("newer", "cuda-client info")?, "info: 498 of 1024 MiB free");
    cluster.running("no-libc")
}

fn with_cuda(containerd: Containerd, nodes: &[&str]) -> Options {
    Options { with_cuda_images: true, ..Options::new(containerd, nodes) }
}

#[test]
fn under_nri() -> Result<()> {
    let cluster =
        Cluster::named("test-images")?.start(&with_cuda(Containerd::V2, &["t4*4", "rtx4090"]))?;
    cluster.install_for_shares("--set controller.replicas=1")?;
    pods_find_the_right_driver(&cluster)?;

    let mut on_geforce = confined("geforce", CUDA, json!({ "nvidia.com/gpu": 1 }));
    on_geforce["spec"]["nodeSelector"] = json!({ "kubernetes.io/hostname": "node2" });
    cluster.run_pod(&on_geforce)?;
    check_versions(&cluster.in_pod("geforce", VERSIONS)?, DEFAULT_DRIVER);
    cluster.end();
    Ok(())
}

#[test]
fn under_the_plugin_alone_and_then_the_shim() -> Result<()> {
    let cluster =
        Cluster::named("test-images-shim")?.start(&with_cuda(Containerd::V1_6, &["t4*4"]))?;
    cluster.install_chart("--set controller.replicas=1")?;

    // With no hook, the one case that stays is an older library in the cache and not ours on the path.
    let whole = json!({ "nvidia.com/gpu": 1 });
    let mut shadowed = confined("shadowed", VLLM, whole.clone());
    container(&mut shadowed)["command"] =
        json!(["sh", "-c", "cuda-client 2>&1 | sed 's/cuInit gave/CUDA error/'; false"]);
    let mut cured = confined("cured", VLLM, whole.clone());
    container(&mut cured)["env"] =
        json!([{ "name": "LD_LIBRARY_PATH", "value": "/usr/local/nvidia/lib64" }]);
    cluster.apply(&list([shadowed, cured, confined("cuda", CUDA, whole)]))?;
    eventually("[cuda-compat-shadows-host-driver]", || cluster.diagnose("why shadowed"))?;
    assert!(cluster.diagnose("why shadowed")?.contains("put /usr/local/nvidia/lib64 first"));
    for pod in ["cured", "cuda"] {
        cluster.running(pod)?;
        check_versions(&cluster.in_pod(pod, VERSIONS)?, DEFAULT_DRIVER);
        assert!(cluster.in_pod(pod, GRAPHICS)?.ends_with("No such device or address"));
    }
    cluster.delete("pods --all")?;

    cluster.on_node(
        "node1",
        "gpuyard runtime configure --engine containerd --set-as-default --restart",
    )?;
    cluster.wait_until("gpunode/node1", "{.status.sharing.via}", "Shim")?;
    pods_find_the_right_driver(&cluster)?;
    cluster.end();
    Ok(())
}

#[test]
fn under_docker_by_the_shim_and_by_cdi() -> Result<()> {
    let cluster = Cluster::named("test-images-docker")?
        .start(&Options { docker: true, ..with_cuda(Containerd::V2, &["t4*2"]) })?;
    let setup = r#"mkdir -p /etc/docker; echo '{"features": {"cdi": true}}' >/etc/docker/daemon.json
        umask 077; gpuyard cdi generate --output /etc/cdi/gpuyard.json; umask 022
        gpuyard runtime configure --engine docker --restart"#;
    cluster.on_node("node1", setup)?;
    show_parameters_in_containers(&cluster)?;
    let run = |options: &str, image: &str, script: &str| {
        cluster.on_node(
            "node1",
            &format!("docker run --rm --network none {options} {image} sh -ec '{script}'"),
        )
    };
    let shim = "--runtime=nvidia --gpus device=0 -e NVIDIA_DRIVER_CAPABILITIES=all";
    let (cdi, both) = ("--device nvidia.com/gpu=0", "--device nvidia.com/gpu=0 --runtime=nvidia");
    let confined = |options: &str| format!("{options} --user 1000 --read-only");

    for options in [shim, cdi] {
        for (image, version) in
            [(VLLM, DEFAULT_DRIVER), (CUDA, NEWER_DRIVER), (CUDA_RHEL, NEWER_DRIVER)]
        {
            let script = format!(
                "{VERSIONS} >/dev/null; ldconfig 2>&1; {BY_CACHE}; /usr/local/nvidia/bin/nvidia-smi >/dev/null"
            );
            check_versions(&run(options, image, &script)?, version);
        }
        check_versions(&run(&confined(options), CUDA, VERSIONS)?, NEWER_DRIVER);
        check_graphics(&run(&confined(options), CUDA, GRAPHICS)?, 1);
    }
    let declining = format!("{shim} -e GPUYARD_CUDA_COMPAT=off");
    check_versions(&run(&declining, CUDA, VERSIONS)?, DEFAULT_DRIVER);
    let with_volumes = format!(
        "{shim} -v /opt/empty:/etc/ld.so.conf.d:ro -v /opt/empty:/etc/nvidia:ro -v /etc/docker:/usr/local/nvidia/own"
    );
    assert_eq!(run(&with_volumes, CUDA, "cuda-client >/dev/null; ls /usr/local/nvidia")?, "own");
    // CDI cannot add to a search path.
    let with_path = format!("{cdi} -e LD_LIBRARY_PATH=/usr/local/nvidia/lib64");
    for options in [shim, both, &with_path] {
        check_versions(&run(&confined(options), VLLM, VERSIONS)?, DEFAULT_DRIVER);
    }
    assert_eq!(run(shim, VLLM, MASKED)?, "ModifyDeviceFiles: 0\n0");
    assert!(run(&format!("{cdi} --device nvidia.com/gpu=1"), CUDA, GRAPHICS)?.starts_with("0x3\n"));

    // From 29.2 on, Docker turns `--gpus` into these options.
    let capped = |options: &str| {
        run(&format!("{options} -e GPUYARD_GPU_MEMORY=1g"), VLLM, "cuda-client info")
    };
    assert_eq!(capped(both)?, "info: 498 of 1024 MiB free");
    assert!(capped(cdi).is_err_and(|error| error.to_string().contains("[cap-needs-the-shim]")));

    let devices = "mkdir /dev/nvidia-caps-imex-channels; mknod /dev/nvidia-caps-imex-channels/channel3 c 2998 3
        mknod /dev/gdrdrv c 2996 0; mknod /dev/nvidia-fs0 c 2995 0; echo settings >/etc/cufile.json";
    cluster.on_node("node1", devices)?;
    let asking = "-e NVIDIA_IMEX_CHANNELS=3 -e NVIDIA_GDS=enabled -e NVIDIA_MIG_MONITOR_DEVICES=all --cap-add SYS_ADMIN";
    let script = "cat /etc/cufile.json; cd /dev; ls nvidia-caps*/* nvidia-fs*; test ! -e gdrdrv";
    assert_eq!(
        run(&format!("{shim} {asking}"), VLLM, script)?,
        "settings\nnvidia-caps-imex-channels/channel3\nnvidia-caps/nvidia-cap2\nnvidia-fs0"
    );

    // A node's covered /proc lets no user namespace start, so only the edited bundle is looked at.
    let hooks_on = |options: &str| {
        let spec = json!({ "process": { "env": ["NVIDIA_VISIBLE_DEVICES=0"] }, "linux": { "namespaces": [{ "type": "user" }] } });
        let script = format!(
            "mkdir -p /opt/bundle; mount -t tmpfs -o {options} none /opt/bundle; cd /opt/bundle; echo '{spec}' >config.json
            gpuyard-runtime create --bundle . remapped >/dev/null 2>&1 || grep -o -e startContainer -e LD_LIBRARY_PATH config.json | sort"
        );
        cluster.on_node("node1", &script)
    };
    assert_eq!(
        [hooks_on("exec")?, hooks_on("noexec")?],
        ["LD_LIBRARY_PATH\nstartContainer", "LD_LIBRARY_PATH"]
    );
    cluster.end();
    Ok(())
}
