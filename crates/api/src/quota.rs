//! A ResourceQuota, as far as it is about `requests.nvidia.com/gpu`.

use gpuyard_core::request::quota::Quota;
use k8s_openapi::api::core::v1::ResourceQuota;
use kube::ResourceExt;
use serde_json::{from_value, json};

pub fn read(quota: &ResourceQuota) -> Option<Quota> {
    Quota::new(quota.name_any(), from_value(json!(quota.spec)).ok()?)
}
