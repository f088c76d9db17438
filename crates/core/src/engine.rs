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

/// Whether the runtime starts even if a plugin in its NRI folder fails. NRI up to 0.6 would keep it from starting.
pub fn survives_failed_plugins(runtime: &str, version: &str) -> bool {
    let numbers = version.trim_start_matches('v').split(|it: char| !it.is_ascii_digit());
    let version = Vec::from_iter(numbers.take(3).map_while(|number| number.parse::<u32>().ok()));
    match runtime {
        "containerd" => version[..] >= [1, 7, 26][..],
        "cri-o" => version[..] >= [1, 32][..],
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_runtime_that_is_known_to_survive_gets_a_plugin() {
        for (runtime, version, survives) in [
            ("containerd", "1.7.24~ds1", false),
            ("containerd", "v1.7.27-k3s1", true),
            ("containerd", "2.1.9+unknown", true),
            ("containerd", "", false),
            ("cri-o", "1.31.9", false),
            ("cri-o", "1.32.0", true),
            ("other", "9.9.9", false),
        ] {
            assert_eq!(survives_failed_plugins(runtime, version), survives, "{runtime} {version}");
        }
    }
}
