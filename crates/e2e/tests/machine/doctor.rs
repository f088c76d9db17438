//! `gpuyard doctor` on broken machines and on healthy ones.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    process::Command,
};

use gpuyard_sim::{
    health::inject,
    install::{self, Layout},
    kernel,
};
use serde_json::Value;
use testbed::run::Run;

use crate::{LIBRARIES, Sim};

const CARD: &str = "sys/bus/pci/devices/0000:1a:00.0";
const DOCKER: &str = "/etc/docker/daemon.json";
const TOOLKIT: &str = "/etc/nvidia-container-runtime/config.toml";
const NVIDIAS_DEFAULT: &str = r#"{"default-runtime": "nvidia", "runtimes": {"nvidia": {"path": "nvidia-container-runtime"}}, "proxies": {"http-proxy": "http://me:hunter2@proxy"}}"#;
const STALE_SPEC: &str =
    "kind: nvidia.com/gpu\nmounts:\n- hostPath: /usr/lib64/libcuda.so.535.54.03\n";

/// Ways to damage a machine.
impl Sim {
    fn put(&self, path: &str, text: &str) -> &Self {
        self.root().write(path, text).unwrap();
        self
    }

    fn remove(&self, path: &str) -> &Self {
        let path = self.dir().join(path);
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(path)).unwrap();
        self
    }

    fn link(&self, path: &str, target: &str) -> &Self {
        _ = fs::remove_file(self.dir().join(path));
        symlink(target, self.dir().join(path)).unwrap();
        self
    }

    fn chmod(&self, path: &str, mode: u32) -> &Self {
        fs::set_permissions(self.dir().join(path), fs::Permissions::from_mode(mode)).unwrap();
        self
    }

    fn unloaded(&self) -> &Self {
        kernel::unload(self.dir()).unwrap();
        self.put("/proc/sys/kernel/osrelease", "6.8.0-9\n")
    }

    fn uninstalled(&self) -> &Self {
        install::uninstall(self.unloaded().dir()).unwrap();
        self
    }

    fn held_by(&self, driver: &str) -> &Self {
        self.unloaded().link(&format!("{CARD}/driver"), driver)
    }

    fn with_modules(&self, list: &str) -> &Self {
        self.unloaded().put("/lib/modules/6.8.0-9/modules.dep", list)
    }

    fn logging(&self, message: &str) -> &Self {
        self.put("/dev/kmsg", &format!("4,1,1,-;{message}\n"))
    }

    fn with_card(&self, product: &str) -> &Self {
        self.put(&format!("{CARD}/device"), product)
    }

    fn suffering(&self, kind: &str) -> &Self {
        inject(self.dir(), "0", kind).unwrap();
        self
    }

    fn with_toolkit(&self) -> &Self {
        self.put("/usr/bin/nvidia-container-runtime", "")
            .put("/usr/bin/nvidia-container-runtime-hook", "")
    }

    fn findings(&self, options: &str) -> Vec<Value> {
        let output = self.gpuyard(&format!("doctor -o json{options}"));
        let findings = serde_json::from_slice::<Value>(&output.stdout).unwrap()["findings"]
            .as_array()
            .unwrap()
            .clone();
        assert_eq!(
            output.status.success(),
            findings.iter().all(|finding| finding["severity"] == "info")
        );
        findings
    }

    fn causes(&self) -> String {
        Vec::from_iter(self.findings("").iter().map(|finding| finding["cause"].as_str().unwrap()))
            .join(" ")
    }
}

type Damage = fn(&Sim) -> &Sim;

#[rustfmt::skip]
const BROKEN: &[(&str, &str, Damage)] = &[
    ("no-gpu", "t4", |sim| sim.remove(CARD)),
    ("gpu-passed-to-vfio", "t4", |sim| sim.held_by("vfio-pci")),
    ("nouveau-holds-gpu", "t4", |sim| sim.held_by("nouveau")),
    ("nova-holds-gpu", "t4", |sim| sim.held_by("NovaCore")),
    ("driver-not-installed", "t4", |sim| sim.uninstalled().put(DOCKER, "{}")),
    ("kernel-upgraded-module-missing", "t4", |sim| sim.with_modules("kernel/nvidia-wmi.ko:")),
    ("kernel-headers-unavailable", "t4", |sim| sim.with_modules("").put("/var/lib/dkms/nvidia/source", "")),
    ("kernel-module-build-failed", "t4", |sim| sim.with_modules("").put("/lib/modules/6.8.0-9/build", "").put("/var/lib/dkms/nvidia/580/build/make.log", "DKMS make.log for kernel 6.8.0-9\nnv.c:1: error: no")),
    ("pci-bar-unassigned", "t4", |sim| sim.unloaded().logging("NVRM: BAR1 is 0M @ 0x0 (PCI:0000:1a:00.0)")),
    ("uvm-broken-by-suspend", "t4", |sim| sim.suffering("suspend").put("/sys/power/suspend_stats/success", "1\n")),
    ("persistenced-socket-missing", "t4", |sim| sim.put("/etc/cdi/nvidia.yaml", "kind: nvidia.com/gpu\nmounts:\n- hostPath: /var/run/x/nvidia-persistenced/socket\n")),
    ("secure-boot-unsigned-module", "t4", |sim| sim.with_modules("dkms/nvidia.ko.zst:").put("/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c", "\x06\0\0\0\x01")),
    ("open-module-on-pre-turing-gpu", "p4", |sim| sim.unloaded().logging(r"NVRM: installed in this system is not supported by open\x0aNVRM: nvidia.ko because it does not include the required GPU")),
    ("open-module-on-pre-turing-gpu", "p4", |sim| sim.put("/proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX Open Kernel Module  580.178.04")),
    ("gpu-needs-open-module", "t4", |sim| sim.with_card("0x2b85")),
    ("gpu-dropped-by-driver-branch", "t4", |sim| sim.unloaded().with_card("0x102d")),
    ("gsp-firmware-not-loadable", "t4", |sim| sim.suffering("unreadable").logging("nvidia 0000:1a:00.0: Direct firmware load for nvidia/580.178.04/gsp_tu10x.bin failed with error -2\\x0aNVRM: RmFetchGspRmImages: No firmware image found")),
    ("driver-library-mismatch", "t4", |sim| sim.put("/proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.86.15")),
    ("libnvidia-ml-missing-on-host", "t4", |sim| { sim.remove_library("libnvidia-ml"); sim }),
    ("libcuda-missing-on-host", "t4", |sim| { sim.remove_library("libcuda"); sim.remove("dev/nvidia-uvm") }),
    ("libcuda-missing-on-host", "t4", |sim| sim.remove(&format!("{LIBRARIES}/libcuda.so.1"))),
    ("driver-not-installed", "t4", |sim| sim.uninstalled().held_by("nouveau")),
    ("cuda-stub-library-loaded", "t4", |sim| sim.put("/opt/cuda/stubs/libcuda.so", "").link(&format!("{LIBRARIES}/libcuda.so.1"), "/opt/cuda/stubs/libcuda.so")),
    ("cuda-compat-shadows-host-driver", "t4", |sim| sim.put("/opt/compat/libcuda.so.535.54.03", "").link("opt/compat/libcuda.so.1", "libcuda.so.535.54.03").put("/etc/ld.so.conf.d/00.conf", "/opt/compat\n")),
    ("device-nodes-missing", "t4*2", |sim| sim.remove("dev/nvidia1")),
    ("uvm-device-nodes-missing", "t4", |sim| sim.remove("dev/nvidia-uvm")),
    ("device-node-mode-or-group", "t4", |sim| sim.chmod("dev/nvidiactl", 0o660)),
    ("driver-hung", "t4", |sim| sim.suffering("hang")),
    ("gsp-firmware-failure", "t4", |sim| sim.suffering("xid=119").suffering("unreadable")),
    ("gpu-fallen-off-bus", "t4*2", |sim| sim.suffering("xid=79")),
    ("gpu-fallen-off-bus", "t4", |sim| sim.suffering("lost")),
    ("gpu-hardware-init-failure", "t4*2", |sim| sim.suffering("unreadable")),
    ("uncorrectable-ecc", "t4*2", |sim| sim.suffering("ecc")),
    ("gpu-memory-worn", "h100", |sim| sim.suffering("remap-failed")),
    ("gpu-slowed-down", "t4", |sim| sim.suffering("thermal")),
    ("fabric-manager-not-running", "a100", |sim| sim.remove("proc/900")),
    ("fabric-manager-version-mismatch", "h100", |sim| sim.suffering("fabric").put("/var/log/fabricmanager.log", "driver interface version 570.86.15 don't match with driver version 580.178.04")),
    ("fabric-manager-without-nvswitch", "t4", |sim| sim.put("/etc/systemd/system/multi-user.target.wants/nvidia-fabricmanager.service", "")),
    ("toolkit-not-installed", "t4", |sim| sim.put(DOCKER, "{}")),
    ("leftover-default-runtime-after-uninstall", "t4", |sim| sim.put(DOCKER, NVIDIAS_DEFAULT)),
    ("runtime-not-registered", "t4", |sim| sim.with_toolkit().put("/etc/containerd/config.toml", "version = 2").put("/var/lib/kubelet/config.yaml", "")),
    ("runtime-not-default", "t4", |sim| sim.with_toolkit().put("/var/lib/kubelet/device-plugins/nvidia-gpu.sock", "").put("/etc/containerd/config.toml", "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.containerd.runtimes.nvidia.options]\nBinaryName = '/usr/bin/nvidia-container-runtime'")),
    ("engine-not-restarted", "t4", |sim| sim.with_toolkit().put(DOCKER, NVIDIAS_DEFAULT).put("/proc/stat", "btime 1000").put("/proc/7/comm", "dockerd\n").put("/proc/7/stat", &format!("7 (dockerd) S{}", " 5".repeat(40)))),
    ("docker-desktop-or-snap-cannot-see-driver", "t4", |sim| sim.put("/snap/bin/docker", "")),
    ("no-cgroups-set-for-rootful", "t4", |sim| sim.with_toolkit().put(TOOLKIT, "[nvidia-container-cli]\nno-cgroups = true")),
    ("ldconfig-path-wrong", "t4", |sim| sim.with_toolkit().put(TOOLKIT, "[nvidia-container-cli]\nldconfig = '@/sbin/ldconfig.real'")),
    ("wrong-driver-root", "t4", |sim| sim.with_toolkit().put(TOOLKIT, "[nvidia-container-cli]\nroot = '/run/nvidia/driver'")),
    ("cdi-spec-stale", "t4", |sim| sim.put("/etc/cdi/nvidia.yaml", STALE_SPEC)),
    ("cdi-spec-unreadable", "t4", |sim| sim.put("/etc/cdi/nvidia.yaml", "kind: nvidia.com/gpu").chmod("etc/cdi/nvidia.yaml", 0o600)),
    ("device-plugin-not-running", "t4", |sim| sim.put("/var/lib/kubelet/device-plugins/kubelet.sock", "")),
];

#[test]
fn each_broken_machine_gives_its_root_cause_and_no_consequence() {
    let wrong = BROKEN.iter().filter_map(|&(cause, spec, damage)| {
        let causes = damage(&Sim::new(spec, Layout::Ubuntu)).causes().replace(" not-checked", "");
        (causes != cause).then_some((cause, causes))
    });
    assert_eq!(Vec::from_iter(wrong), []);
}

#[test]
fn a_healthy_machine_gives_none() {
    for (layout, spec) in
        Layout::ALL.into_iter().zip(["t4*2", "a100*2", "h100*2", "p4", "t4", "t4"])
    {
        assert_eq!(Sim::new(spec, layout).suffering("xid=31").causes(), "", "{layout:?}");
    }
    let with_nvidias_stack = Sim::new("t4", Layout::Ubuntu);
    assert_eq!(with_nvidias_stack.with_toolkit().put(DOCKER, NVIDIAS_DEFAULT).causes(), "");
    assert_eq!(with_nvidias_stack.remove("dev/kmsg").causes(), "not-checked");
}

#[test]
fn a_skipped_check_gives_its_own_reason() {
    let findings = Sim::new("t4", Layout::Ubuntu).suffering("ecc").findings("");
    assert_eq!(findings.last().unwrap()["fix"], "run it again once that is mended");
}

#[test]
fn the_commands_are_the_distributions_own() {
    let sim = Sim::new("t4", Layout::Ubuntu);
    sim.uninstalled();
    for (release, command) in [
        ("ID=debian", "apt-get install linux-headers-6.8.0-9 nvidia-driver"),
        ("ID=linuxmint\nID_LIKE=\"ubuntu debian\"", "ubuntu-drivers install"),
        (
            "ID=\"rocky\"\r\nID_LIKE=\"rhel centos fedora\"\r\n",
            "kernel-devel-6.8.0-9 nvidia-driver-cuda kmod-nvidia-open-dkms",
        ),
    ] {
        let fix = sim.put("/etc/os-release", release).findings("")[0]["fix"].to_string();
        assert!(fix.contains(command), "{fix}");
    }
}

#[test]
fn a_fix_needs_a_yes_and_keeps_what_it_replaces() {
    let sim = Sim::new("t4", Layout::Ubuntu);
    sim.put(DOCKER, "{}").put("/etc/cdi/nvidia.yaml", STALE_SPEC).put("/usr/bin/runc", "");
    assert_eq!(sim.findings(" --fix")[0]["cause"], "cdi-spec-stale");
    assert_eq!(sim.findings(" --fix --yes"), [""; 0]);
    assert_eq!(sim.root().read("/etc/cdi/nvidia.yaml.old").unwrap(), STALE_SPEC);

    assert_eq!(sim.remove("etc/cdi").causes(), "toolkit-not-installed");
    assert_eq!(sim.findings(" --fix --yes"), [""; 0]);
    assert!(sim.root().read(DOCKER).unwrap().contains("gpuyard-runtime"));
}

#[test]
fn a_bundle_has_the_evidence_and_no_secret() {
    let (sim, folder) = (Sim::new("t4", Layout::Ubuntu), tempfile::tempdir().unwrap());
    let path = folder.path().join("ticket.tar.gz");
    for config in [NVIDIAS_DEFAULT, &NVIDIAS_DEFAULT.replace("}}", "")] {
        sim.put(DOCKER, config)
            .logging("Kernel command line: nvidia-drm.modeset=1 password=hunter2")
            .suffering("xid=31")
            .findings(&format!(" --bundle {}", path.display()));
        let text = Command::new("tar").arg("-xzOf").arg(&path).read().unwrap();
        assert!(
            text.contains("Xid (PCI:0000:1a:00): 31")
                && text.contains("580.178.04")
                && !text.contains("hunter2")
        );
    }
}
