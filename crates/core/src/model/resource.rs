//! The names of the extended resources that pods ask for.

pub const WHOLE: &str = "nvidia.com/gpu";

// What an admitted Pod has. Each is the sum over the container's cards, which is what quotas count.
pub const MILLI: &str = "gpuyard.io/gpu-milli";
pub const MEMORY: &str = "gpuyard.io/gpu-memory";
pub const COMPUTE: &str = "gpuyard.io/gpu-compute";
/// A Pod has this only where it is more than one.
pub const CARDS: &str = "gpuyard.io/gpu-cards";

/// A MIG instance that is made for the pod. A profile's name follows, or else `memory`.
pub const INSTANCE_PREFIX: &str = "gpuyard.io/mig-";
pub const INSTANCE_MEMORY: &str = "gpuyard.io/mig-memory";
/// A MIG instance that exists, under the `mixed` strategy. A profile's name follows.
pub const MIG_PREFIX: &str = "nvidia.com/mig-";
/// A reservation pod asks for this before its card, which tells the device plugin who is asking.
pub const RESERVATION: &str = "gpuyard.io/gpu-reservation";

pub const GPUSHARE_MEMORY: &str = "aliyun.com/gpu-mem";
pub const GPUSHARE_COUNT: &str = "aliyun.com/gpu-count";

/// The DRA driver's name, which its DeviceClass of cards has too.
pub const DRA_DRIVER: &str = "gpu.nvidia.com";
/// The DeviceClass of MIG instances.
pub const MIG_CLASS: &str = "mig.nvidia.com";

/// Whether the device plugin serves a resource of that name.
pub fn is_advertised(name: &str) -> bool {
    name.strip_suffix(".shared").unwrap_or(name) == WHOLE || name.starts_with(MIG_PREFIX)
}
