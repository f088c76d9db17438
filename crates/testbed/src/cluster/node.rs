//! A node's PID 1: a private view of this machine, simulated GPUs, containerd, kubelet and kube-proxy.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
    thread::sleep,
    time::Duration,
};

use anyhow::{Result, ensure};
use gpuyard_sim::{install, kernel};
use rustix::mount::{MountFlags, MountPropagationFlags, mount_bind, mount_change, mount_remount};

use super::{
    Cluster, cgroups, control_plane,
    init::{self, NETWORK, Services, cover, mount},
    plan::{Node, Plan},
};
use crate::{
    image,
    run::{Run, wait_for},
};

/// Those of them that the plan has.
const PROGRAMS: [&str; 11] = [
    "containerd",
    "containerd-shim-runc-v2",
    "ctr",
    "runc",
    "kubelet",
    "kube-proxy",
    "kubectl",
    "gpuyard",
    "dockerd",
    "docker",
    "docker-proxy",
];
/// A late node waits for this file.
pub(super) const JOINED: &str = "/etc/joined";
const CNI_PLUGINS: [&str; 3] = ["bridge", "host-local", "loopback"];
/// The kubelet writes these, and they are the whole machine's.
const SYSCTLS: [&str; 6] = [
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
];

pub(super) fn init(cluster: &Cluster, plan: &Plan, node: &Node) -> Result<()> {
    let (top, own) = (cluster.dir(), cluster.dir().join(&node.name));
    let is_first_boot = !own.join("usr").exists();
    init::announce(&own)?;
    rustix::system::sethostname(node.name.as_bytes())?;
    connect(cluster, node)?;
    mount_disk(&own, &plan.packages)?;
    mount_kernel()?;
    mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC)?;

    let root = Path::new("/");
    if is_first_boot {
        install_system(cluster, node)?;
        match node.layout {
            Some(_) if node.machine.gpus.is_empty() => {}
            Some(layout) => {
                install::install(root, &plan.sim, layout, &node.machine.driver_version)?
            }
            None => pose_as_ubuntu()?,
        }
    }
    kernel::power_on(root, &node.machine)?;
    // As udev does: it loads `nvidia` alone, and makes no device nodes.
    if install::version(root).is_some() {
        kernel::load(root, false)?;
    }

    let mut services = Services::new("/var/log".as_ref(), "/run".as_ref());
    if !node.machine.gpus.is_empty() {
        services.start(top.join("bin/nvidia-persistenced"), "")?;
    }
    if node.machine.gpus.iter().any(|gpu| gpu.nvlinks > 0) {
        services.start(top.join("bin/nv-fabricmanager"), "")?;
    }
    services.start("containerd", "")?;
    wait_for("containerd", || Command::new("ctr").arg("version").read())?;
    if is_first_boot {
        Command::new("ctr").words("--namespace k8s.io images import").arg(&plan.images).read()?;
    }
    if plan.programs.contains_key("dockerd") {
        services.start(
            "dockerd",
            "--iptables=false --bridge=none --containerd /run/containerd/containerd.sock",
        )?;
        wait_for("dockerd", || Command::new("docker").arg("version").read())?;
        Command::new("docker").words("load --input").arg(&plan.images).read()?;
    }
    wait_for("the control plane", || {
        Ok(fs::metadata(top.join(control_plane::NAME).join("ready"))?)
    })?;
    if node.is_late {
        fs::write(own.join("ready"), "")?;
        while !Path::new(JOINED).exists() {
            sleep(Duration::from_millis(100));
        }
    }
    let kubeconfig = format!("--kubeconfig {}/admin.conf", top.display());
    // ResourceHealthStatus is left off, since with it the kubelet of 1.34 cannot report on a claim that it has prepared twice.
    // A kubelet tries to prepare a claim again only when it next syncs the pod, which is a minute later by default.
    let dra = if plan.gates.is_empty() {
        ""
    } else {
        "--feature-gates DRAConsumableCapacity=true --sync-frequency 5s"
    };
    services.start(
        "kubelet",
        &format!(
            "{kubeconfig} --config /etc/kubelet.yaml --node-ip {NETWORK}.{} --v 2 {dra}",
            10 + node.number
        ),
    )?;
    // Connection tracking and OOM scores are the whole machine's too.
    let hands_off = "--conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 --oom-score-adj 0";
    services.start("kube-proxy", &format!("{kubeconfig} {hands_off}"))?;
    fs::write(own.join("ready"), "")?;
    services.supervise()
}

/// A system that the stand-in driver images are tagged for, with a kernel that has no NVIDIA module.
fn pose_as_ubuntu() -> Result<()> {
    let modules =
        Path::new("/lib/modules").join(fs::read_to_string("/proc/sys/kernel/osrelease")?.trim());
    fs::create_dir_all(&modules)?;
    fs::write(modules.join("modules.dep"), "")?;
    Ok(fs::write("/etc/os-release", "ID=ubuntu\nVERSION_ID=\"24.04\"\n")?)
}

fn connect(cluster: &Cluster, Node { name, number, .. }: &Node) -> Result<()> {
    let control_plane =
        wait_for("the control plane's network", || cluster.init_pid(control_plane::NAME))?;
    let on_bridge = |script: &str| {
        init::ip(
            Command::new("nsenter").args([&format!("--net=/proc/{control_plane}/ns/net"), "ip"]),
            script,
        )
    };
    // The last boot's cable may linger.
    _ = on_bridge(&format!("link del {name}\n"));
    on_bridge(&format!(
        "link add {name} type veth peer name eth0 netns 1\nlink set {name} master br0 up\n"
    ))?;
    // A fixed hardware address, so that neighbours' caches hold through a reboot.
    let script = format!(
        "link set lo up\nlink set eth0 address 02:00:00:00:00:{number:02x} up\naddr add {NETWORK}.{}/24 dev eth0\nroute add default via {NETWORK}.1\n",
        10 + number
    );
    init::ip(&mut Command::new("ip"), &script)?;
    Ok(fs::write("/proc/sys/net/ipv4/ip_forward", "1")?)
}

/// What is written here outlives a reboot, and never reaches the real machine.
fn mount_disk(own: &Path, packages: &[PathBuf]) -> Result<()> {
    ensure!(
        Path::new("/lib").is_symlink(),
        "the local cluster needs a machine whose /lib is a link into /usr"
    );
    let folder = |name: &str| {
        fs::create_dir_all(own.join(name)).map(|()| own.join(name).display().to_string())
    };
    let unpacked: String =
        packages.iter().map(|package| format!(":{}/usr", package.display())).collect();
    for (name, below) in [("usr", &*unpacked), ("etc", "")] {
        let options = format!(
            "lowerdir=/{name}{below},upperdir={},workdir={}",
            folder(name)?,
            folder(&format!("{name}.work"))?
        );
        mount("overlay", format!("/{name}"), &options)?;
    }
    for path in ["/var/lib", "/var/log", "/opt"] {
        mount_bind(folder(&path[1..])?, path)?;
    }
    mount("tmpfs", "/run", "mode=755")?;
    // As on Debian and Ubuntu.
    Ok(mount_remount("/run", MountFlags::NOEXEC, "")?)
}

fn mount_kernel() -> Result<()> {
    mount("proc", "/proc", "")?;
    cgroups::mount_sys()?;

    mount("tmpfs", "/run/dev", "mode=755")?;
    Command::new("cp")
        .words("-a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /run/dev")
        .run()?;
    mount_bind("/run/dev", "/dev")?;
    mount("devpts", "/dev/pts", "newinstance,ptmxmode=666")?;
    mount("tmpfs", "/dev/shm", "")?;
    for (name, target) in [
        ("ptmx", "pts/ptmx"),
        ("fd", "/proc/self/fd"),
        ("stdin", "fd/0"),
        ("stdout", "fd/1"),
        ("stderr", "fd/2"),
    ] {
        symlink(target, Path::new("/dev").join(name))?;
    }

    let scratch = Path::new("/run/covers");
    fs::create_dir(scratch)?;
    for path in
        SYSCTLS.map(|name| format!("/proc/sys/{name}")).into_iter().chain(["/proc/devices".into()])
    {
        if let Ok(value) = fs::read_to_string(&path) {
            cover(&path, scratch, &value)?;
        }
    }
    cover(
        "/proc/sys/kernel/random/boot_id",
        scratch,
        &fs::read_to_string("/proc/sys/kernel/random/uuid")?,
    )?;
    ["/proc/driver", "/sys/bus/pci/devices"]
        .into_iter()
        .try_for_each(|folder| mount("tmpfs", folder, "mode=755"))
}

fn install_system(cluster: &Cluster, node: &Node) -> Result<()> {
    let top = cluster.dir();
    let replace = |path: &str| {
        _ = fs::remove_file(path);
        fs::create_dir_all(Path::new(path).with_file_name("")).map(|()| PathBuf::from(path))
    };
    // Debian's containerd 1.7 looks in the last.
    let folders = [
        ("/usr/local/bin", &PROGRAMS[..]),
        ("/opt/cni/bin", &CNI_PLUGINS),
        ("/usr/lib/cni", &CNI_PLUGINS),
    ];
    for (folder, names) in folders {
        for name in names.iter().filter(|name| top.join("bin").join(name).exists()) {
            symlink(top.join("bin").join(name), replace(&format!("{folder}/{name}"))?)?;
        }
    }
    fs::copy(top.join("bin/modprobe"), replace("/usr/sbin/modprobe")?)?;
    let systemctl = replace("/usr/local/bin/systemctl")?;
    fs::write(
        &systemctl,
        format!(
            "#!/bin/sh\nexec {}/bin/xtask inside {} systemctl \"$@\"\n",
            top.display(),
            cluster.name
        ),
    )?;
    fs::set_permissions(systemctl, fs::Permissions::from_mode(0o755))?;
    if !Path::new("/usr/sbin/iptables").exists() {
        // An unpacked package lacks the links that its installation would make.
        for name in [
            "iptables",
            "iptables-save",
            "iptables-restore",
            "ip6tables",
            "ip6tables-save",
            "ip6tables-restore",
        ] {
            symlink("xtables-nft-multi", replace(&format!("/usr/sbin/{name}"))?)?;
        }
    }

    // This machine's own container setup is none of the node's business.
    for folder in ["containerd", "cni", "cdi", "docker", "crio", "nvidia-container-runtime"] {
        _ = fs::remove_dir_all(Path::new("/etc").join(folder));
    }
    let fill = |template: &str| {
        template
            .replace("$PAUSE", image::PAUSE)
            .replace("$NUMBER", &node.number.to_string())
            .replace("$CLUSTER", &top.display().to_string())
    };
    let files = [
        ("/etc/containerd/config.toml", include_str!("node/containerd.toml")),
        ("/etc/cni/net.d/10-bridge.conflist", include_str!("node/cni.json")),
        ("/etc/kubelet.yaml", include_str!("node/kubelet.yaml")),
        ("/etc/resolv.conf", ""),
        ("/etc/hostname", &node.name),
    ];
    files
        .into_iter()
        .try_for_each(|(path, template)| Ok(fs::write(replace(path)?, fill(template))?))
}
