//! The one catalogue of causes. Whatever reports a failure takes its id and remedy from here.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A known reason for GPUs not to work.
#[derive(Debug)]
pub struct Cause {
    /// Programs match on it, so it never changes.
    pub id: &'static str,
    pub severity: Severity,
    pub fix: &'static str,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
    Info,
}

/// A cause that was seen on a machine.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    /// The cause's id.
    pub cause: String,
    pub severity: Severity,
    /// What was seen.
    pub evidence: String,
    /// What to do about it.
    pub fix: String,
}

impl Cause {
    pub fn found(&self, evidence: impl fmt::Display) -> Finding {
        Finding {
            cause: self.id.to_owned(),
            severity: self.severity,
            // Engines and node conditions show a single line.
            evidence: evidence.to_string().split_whitespace().collect::<Vec<_>>().join(" "),
            fix: self.fix.to_owned(),
        }
    }
}

pub fn by_id(id: &str) -> Option<&'static Cause> {
    ALL.iter().find(|cause| cause.id == id)
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {} [{}]", self.evidence, self.fix, self.cause)
    }
}

impl std::error::Error for Finding {}

macro_rules! catalogue {
    ($($name:ident = $id:literal, $severity:ident, $fix:literal;)*) => {
        $(pub const $name: Cause = Cause { id: $id, severity: Severity::$severity, fix: $fix };)*
        pub const ALL: &[Cause] = &[$($name),*];
    };
}

catalogue! {
    NO_GPU = "no-gpu", Error,
        "use a machine with an NVIDIA card; in a virtual machine, pass the card through";
    DRIVER_NOT_INSTALLED = "driver-not-installed", Error,
        "install the NVIDIA driver on the host";
    NOUVEAU_HOLDS_GPU = "nouveau-holds-gpu", Error,
        "blacklist nouveau, rebuild the initramfs and reboot";
    NOVA_HOLDS_GPU = "nova-holds-gpu", Error,
        "blacklist nova, nova_core and nova_drm, rebuild the initramfs and reboot";
    MODULE_MISSING = "kernel-upgraded-module-missing", Error,
        "run `modprobe nvidia`; if this kernel has no such module, install the driver with DKMS";
    DRIVER_LIBRARY_MISMATCH = "driver-library-mismatch", Error,
        "reboot, so that the kernel module of the installed driver is loaded";
    NVML_MISSING = "libnvidia-ml-missing-on-host", Error,
        "install the driver's NVML package (Debian: libnvidia-ml1, Ubuntu: libnvidia-compute-<branch>, \
         RHEL: libnvidia-ml), or set the driver root if the driver lies elsewhere";
    LIBCUDA_MISSING = "libcuda-missing-on-host", Error,
        "install the driver's CUDA package (Debian: libcuda1, Ubuntu: libnvidia-compute-<branch>, \
         RHEL: nvidia-driver-cuda-libs)";
    WRONG_DRIVER_ROOT = "wrong-driver-root", Error,
        "correct the driver root (the chart's driverRoot, or --driver-root), or unset it to search the usual places";
    UVM_MISSING = "uvm-device-nodes-missing", Error,
        "run `nvidia-modprobe -u -c 0` on the host, and read `dmesg` if that fails; CUDA cannot start without nvidia-uvm";
    DEVICE_NODES_MISSING = "device-nodes-missing", Error,
        "run `nvidia-smi` as root on the host, which makes the device nodes";
    NVML_FAILED = "nvml-failed", Error,
        "run `nvidia-smi` on the host and look for NVRM lines in `dmesg`";
    DRIVER_HUNG = "driver-hung", Error,
        "look for Xid lines in `dmesg`, then drain and reboot the node";
    GPU_UNREADABLE = "gpu-hardware-init-failure", Error,
        "look for the card's address in `dmesg`; reboot, and have the card checked if it recurs";
    MIG_NOT_OFFERED = "mig-mode-not-offered", Warning,
        "turn MIG off with `nvidia-smi -i <index> -mig 0` to offer the whole card";
    EXTRA_DEVICE_MISSING = "extra-device-missing", Warning,
        "load its kernel module, or take it out of the GpuPolicy's extraDevices";
    LEFTOVER_DEFAULT_RUNTIME = "leftover-default-runtime-after-uninstall", Warning,
        "make runc the default runtime again and restart the engine";
    STATE_DIR_UNUSABLE = "state-directory-unusable", Error,
        "make the state directory (the chart's stateDir) writable, with free space, on a file system without noexec";
    LEDGER_NOT_SAVED = "ledger-not-saved", Warning,
        "free space in the state directory, or run the gpuyard release that wrote the ledger";
    BAD_VARIABLE = "bad-nvidia-variable", Error,
        "correct the variable, in the image or on the command line";
    STALE_GPU = "stale-gpu-uuid", Error,
        "name a GPU that `gpuyard gpus` lists, or use `all`";
    REQUIREMENT_UNMET = "cuda-too-new-for-driver", Error,
        "upgrade the driver, use an image that suits it, or set NVIDIA_DISABLE_REQUIRE=1 to try anyway";
    RUNTIME_NOT_DEFAULT = "runtime-not-default", Error,
        "add --runtime=nvidia, or run `gpuyard runtime configure --engine docker --set-as-default --restart`";
    NO_OCI_RUNTIME = "oci-runtime-missing", Error,
        "install runc or crun";
    SHARING_UNAVAILABLE = "sharing-unavailable", Info,
        "turn on NRI in the container runtime, or let gpuyard set up its shim with the chart's runtime.configure";
    NOT_SELECTED = "sharing-not-selected", Info,
        "give the node those labels if it should share its cards";
    SHARE_NOT_GRANTED = "share-not-granted", Error,
        "it starts once that changes; see `kubectl gpuyard status`, or delete the pod to have it placed anew";
    SHARE_OVERRUN = "share-overrun", Warning,
        "ask for a larger share; graphics, video and programs that bypass the loader are not held by the limiter";
    SELFTEST_FAILED = "selftest-failed", Error,
        "run `gpuyard selftest` on the idle card again, and look for Xid lines in `dmesg`";
    FELL_OFF_BUS = "gpu-fallen-off-bus", Error,
        "drain and reboot the node; have the card and its slot checked if it recurs";
    UNCORRECTABLE_ECC = "uncorrectable-ecc", Error,
        "move the work to another card and reset this one; replace it if errors recur";
    MEMORY_WORN = "gpu-memory-worn", Error,
        "have the card checked with NVIDIA's field diagnostic, and plan to replace it";
    REPAIR_PENDING = "gpu-memory-repair-pending", Error,
        "reset the card or reboot the node when that is convenient";
    GSP_FAILED = "gsp-firmware-failure", Error,
        "reset the card or reboot the node; try another driver release if it recurs";
    NVLINK_FAILED = "nvlink-failure", Error,
        "see `nvidia-smi nvlink -s` and Fabric Manager's log, then drain and reboot the node";
    GPU_FAULT = "gpu-fault", Error,
        "reset the card or reboot the node; have the card checked if it recurs";
    FABRIC_NOT_READY = "fabric-manager-not-running", Error,
        "start nvidia-fabricmanager, of exactly the driver's version, and read its log";
    ISOLATED_BY_ADMIN = "gpu-isolated-by-admin", Warning,
        "run `kubectl gpuyard card release NODE GPU` to offer it again";
    SLOWED_DOWN = "gpu-slowed-down", Warning,
        "check the machine's cooling and its power supplies";
    FOREIGN_MEMORY = "gpu-memory-held-outside-grants", Warning,
        "stop that process, or run it in a pod that asks for the card; shares do not get this memory";
    APPLICATION_XID = "application-xid", Info,
        "the card is fine; run the program under compute-sanitizer to find its error";
    PASSING_XID = "passing-xid", Info,
        "the card stays in use; restart any program that it hit, and have the card checked if it recurs";
    LOG_UNREADABLE = "kernel-log-unreadable", Info,
        "make /dev/kmsg readable; until then Xids come from NVML alone, with no process and no NVSwitch errors";
    CDI_SPEC_STALE = "cdi-spec-stale", Warning,
        "make the CDI folder writable, or run `gpuyard cdi generate --output FILE`";
    KUBELET_UNREACHABLE = "kubelet-unreachable", Warning,
        "set the chart's kubeletDir to the kubelet's --root-dir";
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn ids_are_unique_and_documented() {
        let page = include_str!("../../../docs/troubleshooting.md");
        assert_eq!(ALL.iter().map(|cause| cause.id).collect::<BTreeSet<_>>().len(), ALL.len());
        for Cause { id, .. } in ALL {
            assert!(page.contains(&format!("`{id}`")), "docs/troubleshooting.md lacks {id}");
        }
    }

    #[test]
    fn a_finding_is_one_line() {
        assert_eq!(
            DRIVER_NOT_INSTALLED.found("no\r\n  module").to_string(),
            "no module; install the NVIDIA driver on the host [driver-not-installed]"
        );
    }
}
