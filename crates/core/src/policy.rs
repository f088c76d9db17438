//! What the admin wants of a node.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::devices::IMEX_CHANNEL;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct NodePolicy {
    pub extra_devices: Vec<ExtraDevice>,
}

// Opt-in, because their mere presence changes which transport NCCL picks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ExtraDevice {
    Infiniband,
    Gdrcopy,
    Imex,
}

impl ExtraDevice {
    pub fn owns(self, node: &str) -> bool {
        match self {
            Self::Infiniband => {
                node.starts_with("/dev/infiniband/uverbs") || node == "/dev/infiniband/rdma_cm"
            }
            Self::Gdrcopy => node == "/dev/gdrdrv",
            Self::Imex => node == IMEX_CHANNEL,
        }
    }
}
