//! Which of NVIDIA's driver images a node gets, and how far it has come with it.

use std::collections::BTreeMap;

use serde::Serialize;
use sha2::{Digest, Sha256};

use super::module;
use crate::model::{
    cause::{self, Finding},
    pci::PciCard,
    policy::{DriverPolicy, ModuleType, NVIDIAS_IMAGES},
    version::Version,
};

/// Where a driver container binds its root, as its last step.
pub const ROOT: &str = "/run/nvidia/driver";
/// The variable by which a driver container tells its recipe's id.
pub const VARIABLE: &str = "GPUYARD_DRIVER";
/// The label that puts a recipe's driver pod on a node. The pods and their DaemonSet have it too.
pub const LABEL: &str = "gpuyard.io/driver";
/// This stands in place of a recipe's id: the node is to have no driver of ours.
pub const NONE: &str = "none";
/// The systems that NVIDIA publishes images for.
const PUBLISHED: [&str; 9] = [
    "ubuntu22.04",
    "ubuntu24.04",
    "ubuntu26.04",
    "rhel8",
    "rhel9",
    "rhel10",
    "rocky8",
    "rocky9",
    "rocky10",
];

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Platform {
    /// The system's name, as the images' tags have it: ubuntu24.04, rhel9.
    pub os: String,
    pub kernel: String,
}

/// Whose driver a machine has: its own, a driver container's, or none.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Survey {
    pub platform: Platform,
    /// Sound or not.
    pub has_own: bool,
    /// Another operator's container runs, or a module is loaded that may be the machine's own.
    pub is_taken: bool,
    /// Whether the module is on disk, for the running kernel.
    pub has_module: bool,
    /// A driver container has ended, and could not unload its modules.
    pub is_abandoned: bool,
    /// The recipe of our container, once it is up.
    pub running: Option<String>,
}

/// How a node stands with its driver.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Installation {
    pub phase: Phase,
    pub platform: Platform,
    /// Whether the machine has a driver that is not gpuyard's, sound or not. Beside gpuyard's, only
    /// one with a kernel module counts.
    pub has_own: bool,
    /// The last spec.driver that the agent has seen.
    pub ordered: Option<String>,
    /// The recipe of the driver container that is up.
    pub running: Option<String>,
}

// Missing is the only one in which a node is given its first driver.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Phase {
    Missing,
    Draining,
    Installing,
    #[default]
    Validating,
    Ready,
    Failed,
}

/// All that tells one driver container from another. A change to its JSON would roll every cluster.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Recipe {
    pub image: String,
    pub pull_secrets: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// The container downloads RHEL's packages, on the host's subscription. It follows from the image.
    #[serde(skip)]
    pub needs_entitlement: bool,
}

impl Platform {
    /// Reads the system from the texts of `/etc/os-release` and `uname -r`.
    pub fn parse(os_release: &str, kernel: &str) -> Self {
        let field = |name: &str| {
            let value = os_release
                .lines()
                .find_map(|line| line.trim().strip_prefix(name)?.strip_prefix('='));
            value.unwrap_or_default().trim_matches(['"', '\'']).to_lowercase()
        };
        let (id, mut version) = (field("ID"), field("VERSION_ID"));
        if ["rhel", "rocky", "ol"].contains(&&*id) {
            version.truncate(version.find('.').unwrap_or(version.len()));
        }
        Self { os: id + &version, kernel: kernel.trim().into() }
    }
}

impl Recipe {
    pub fn new(policy: &DriverPolicy, Platform { os, kernel }: &Platform) -> Result<Self, Finding> {
        let DriverPolicy { version, repository, .. } = policy;
        let tag = match (policy.precompiled, version.split_once('.')) {
            (true, parts) => {
                format!("{}-{kernel}-{os}", parts.map_or(&**version, |(branch, _)| branch))
            }
            (false, Some(_)) => format!("{version}-{os}"),
            (false, None) => {
                return Err(cause::DRIVER_IMAGE_UNAVAILABLE.found(format!(
                    "{version} is only a branch, which will do for precompiled images alone"
                )));
            }
        };
        // The node has chosen part of it.
        let is_tag =
            tag.len() <= 128 && tag.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        if !is_tag || os.is_empty() || (repository == NVIDIAS_IMAGES && !PUBLISHED.contains(&&**os))
        {
            return Err(cause::DRIVER_IMAGE_UNAVAILABLE
                .found(format!("{repository} has no image for this node's system, {os:?}")));
        }
        let mut env = policy.env.clone();
        // apt and curl read only the lower case.
        for name in ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"] {
            if let Some(value) = policy.env.get(name) {
                env.entry(name.to_lowercase()).or_insert_with(|| value.clone());
            }
        }
        if policy.kernel_module_type != ModuleType::Auto {
            env.insert(
                "KERNEL_MODULE_TYPE".into(),
                format!("{:?}", policy.kernel_module_type).to_lowercase(),
            );
        }
        Ok(Self {
            image: format!("{repository}:{tag}"),
            pull_secrets: policy.image_pull_secrets.clone(),
            env,
            needs_entitlement: os.starts_with("rhel") && !policy.precompiled,
        })
    }

    /// Fit for a label and a name.
    pub fn id(&self) -> String {
        let digest = Sha256::digest(serde_json::json!(self).to_string());
        digest[..5].iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

/// What would keep the policy's driver off a node that has none.
pub fn obstacle(policy: &DriverPolicy, platform: &Platform, cards: &[PciCard]) -> Option<Finding> {
    let is_open = (policy.kernel_module_type != ModuleType::Auto)
        .then_some(policy.kernel_module_type == ModuleType::Open);
    let version = Version::parse(&policy.version);
    let of_card = |card: &PciCard| match card.driver.as_deref() {
        Some("vfio-pci") => Some(
            cause::GPU_PASSED_TO_VFIO.found(format!("vfio-pci holds the card at {}", card.address)),
        ),
        _ => module::obstacle(card, version.as_ref(), is_open),
    };
    // One card that the driver can have is reason enough.
    let obstacles: Option<Vec<_>> = cards.iter().map(of_card).collect();
    obstacles.and_then(|all| all.into_iter().next()).or(Recipe::new(policy, platform).err())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    const UBUNTU: &str =
        "NAME=\"Ubuntu\"\r\nVERSION_ID=\"24.04\"\r\nID=ubuntu\r\nID_LIKE=debian\r\n";

    fn recipe(policy: Value, os_release: &str) -> Result<Recipe, String> {
        Recipe::new(
            &from_value(policy).unwrap(),
            &Platform::parse(os_release, "6.8.0-45-generic\n"),
        )
        .map_err(|finding| finding.cause)
    }

    #[test]
    fn the_image_follows_the_system() {
        let image = |policy, os_release| {
            recipe(policy, os_release).map(|recipe| recipe.image).unwrap_or_else(|cause| cause)
        };
        let debian = "ID=debian\nVERSION_ID='12'";
        assert_eq!(
            image(json!({ "version": "580.95.05" }), UBUNTU),
            "nvcr.io/nvidia/driver:580.95.05-ubuntu24.04"
        );
        assert_eq!(
            image(json!({}), "ID=\"rhel\"\nVERSION_ID=\"9.6\""),
            "nvcr.io/nvidia/driver:595.91.07-rhel9"
        );
        assert_eq!(
            image(json!({ "precompiled": true }), UBUNTU),
            "nvcr.io/nvidia/driver:595-6.8.0-45-generic-ubuntu24.04"
        );
        assert_eq!(
            image(json!({ "repository": "own/driver" }), debian),
            "own/driver:595.91.07-debian12"
        );
        for (policy, os_release) in [
            (json!({}), debian),
            (json!({ "version": "580" }), UBUNTU),
            (json!({ "repository": "own" }), "ID=x@sha256:0"),
        ] {
            assert_eq!(image(policy, os_release), "driver-image-unavailable");
        }
    }

    #[test]
    fn an_id_stays_the_same_in_every_release() {
        let recipe =
            recipe(json!({ "env": { "HTTPS_PROXY": "p" }, "kernelModuleType": "open" }), UBUNTU)
                .unwrap();
        assert!(recipe.env.keys().eq(["HTTPS_PROXY", "KERNEL_MODULE_TYPE", "https_proxy"]));
        assert_eq!(recipe.id(), "9f012a6c6c");
    }

    #[test]
    fn what_holds_the_cards_is_named() {
        let card = |product, driver: Option<&str>| PciCard {
            product,
            driver: driver.map(Into::into),
            ..PciCard::default()
        };
        let cause = |cards: &[PciCard]| {
            obstacle(&DriverPolicy::default(), &Platform::parse(UBUNTU, "6"), cards)
                .map(|finding| finding.cause)
        };
        assert_eq!(cause(&[card(0x1eb8, Some("nouveau"))]).unwrap(), "nouveau-holds-gpu");
        assert_eq!(cause(&[card(0x1bb3, None)]).unwrap(), "gpu-dropped-by-driver-branch");
        assert_eq!(cause(&[card(0x1eb8, Some("vfio-pci")), card(0x1eb8, None)]), None);
    }
}
