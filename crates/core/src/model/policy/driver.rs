//! Which driver a node that has none gets.

use std::collections::BTreeMap;

pub const NVIDIAS_IMAGES: &str = "nvcr.io/nvidia/driver";
/// The driver for nodes that have none of their own. Any change rolls over them, node by node.
#[derive(Debug, Clone, PartialEq)]
#[cfg_attr(test, derive(serde::Deserialize), serde(rename_all = "camelCase", default))]
pub struct DriverPolicy {
    /// Off, it installs and changes nothing; the drivers that it has installed stay.
    pub enabled: bool,
    /// Such as 580.95.05. Precompiled images go by the branch alone.
    pub version: String,
    /// The image without its tag.
    pub repository: String,
    /// Takes the image that has modules for the node's very kernel, and builds none.
    pub precompiled: bool,
    pub kernel_module_type: ModuleType,
    /// Names of Secrets in gpuyard's namespace.
    pub image_pull_secrets: Vec<String>,
    /// For the driver's container, such as HTTPS_PROXY.
    pub env: BTreeMap<String, String>,
}

/// What a pool has otherwise than the policy's driver.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct DriverChanges {
    pub enabled: Option<bool>,
    pub version: Option<String>,
    pub repository: Option<String>,
    pub precompiled: Option<bool>,
    pub kernel_module_type: Option<ModuleType>,
    pub image_pull_secrets: Option<Vec<String>>,
    pub env: Option<BTreeMap<String, String>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[cfg_attr(test, derive(serde::Deserialize), serde(rename_all = "lowercase"))]
pub enum ModuleType {
    #[default]
    Auto,
    Open,
    Proprietary,
}

impl Default for DriverPolicy {
    fn default() -> Self {
        Self {
            enabled: false,
            // A new default would roll over every cluster that names none.
            version: "595.91.07".into(),
            repository: NVIDIAS_IMAGES.into(),
            precompiled: false,
            kernel_module_type: ModuleType::Auto,
            image_pull_secrets: Vec::new(),
            env: BTreeMap::new(),
        }
    }
}

impl DriverPolicy {
    pub(super) fn with(self, changes: DriverChanges) -> Self {
        Self {
            enabled: changes.enabled.unwrap_or(self.enabled),
            version: changes.version.unwrap_or(self.version),
            repository: changes.repository.unwrap_or(self.repository),
            precompiled: changes.precompiled.unwrap_or(self.precompiled),
            kernel_module_type: changes.kernel_module_type.unwrap_or(self.kernel_module_type),
            image_pull_secrets: changes.image_pull_secrets.unwrap_or(self.image_pull_secrets),
            env: changes.env.unwrap_or(self.env),
        }
    }
}
