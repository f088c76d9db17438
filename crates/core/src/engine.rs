//! Container engines' configuration, as text in and text out.

pub mod containerd;
pub mod crio;
pub mod docker;
pub mod managed;
pub mod marks;
pub mod toml;

/// The name by which engines, manifests and `docker run --runtime` know the runtime.
pub const RUNTIME: &str = "nvidia";
/// The shim's own name.
pub const SHIM: &str = "gpuyard-runtime";
/// The name that existing configs call, and that k3s and RKE2 look for.
pub const NVIDIA_SHIM: &str = "nvidia-container-runtime";

#[derive(Debug, Clone, Copy)]
pub struct Setup<'a> {
    /// The shim's path.
    pub program: &'a str,
    pub as_default: bool,
}

/// Taking the runtime away from under a default that names it would stop the engine.
fn check_default_survives(default: Option<&str>, has_runtime: bool) -> anyhow::Result<()> {
    anyhow::ensure!(
        default != Some(RUNTIME) || has_runtime,
        "{RUNTIME} was made the default runtime by hand, and the engine would not start without it; choose another default first"
    );
    Ok(())
}
