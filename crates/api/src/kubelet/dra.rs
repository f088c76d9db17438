//! The DRA plugin API, with the registration that leads the kubelet to it, and the devices' health.

use std::collections::BTreeMap;

use prost::Message;

pub const GET_INFO: &str = "/pluginregistration.Registration/GetInfo";
pub const NOTIFY: &str = "/pluginregistration.Registration/NotifyRegistrationStatus";
pub const PREPARE: &str = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodePrepareResources";
pub const UNPREPARE: &str = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodeUnprepareResources";
pub const WATCH_HEALTH: &str = "/v1alpha1.DRAResourceHealth/NodeWatchResources";

pub const PLUGIN_TYPE: &str = "DRAPlugin";
pub const SERVICES: [&str; 2] = ["v1.DRAPlugin", "v1alpha1.DRAResourceHealth"];
pub const HEALTHY: i32 = 1;
pub const UNHEALTHY: i32 = 2;

/// It names no endpoint, so the kubelet calls the socket at which it has asked.
#[derive(Clone, PartialEq, Message)]
pub struct Info {
    #[prost(string, tag = "1")]
    pub plugin_type: String,
    #[prost(string, tag = "2")]
    pub driver: String,
    #[prost(string, repeated, tag = "4")]
    pub services: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Registered {
    /// Empty if the kubelet has accepted the plugin.
    #[prost(string, tag = "2")]
    pub error: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Claims {
    #[prost(message, repeated, tag = "1")]
    pub claims: Vec<Claim>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Claim {
    #[prost(string, tag = "1")]
    pub namespace: String,
    #[prost(string, tag = "2")]
    pub uid: String,
    #[prost(string, tag = "3")]
    pub name: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct AllPrepared {
    #[prost(btree_map = "string, message", tag = "1")]
    pub by_uid: BTreeMap<String, Prepared>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Prepared {
    #[prost(message, repeated, tag = "1")]
    pub devices: Vec<Device>,
    #[prost(string, tag = "2")]
    pub error: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Device {
    #[prost(string, repeated, tag = "1")]
    pub requests: Vec<String>,
    #[prost(string, tag = "2")]
    pub pool: String,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, repeated, tag = "4")]
    pub cdi_ids: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct AllUnprepared {
    #[prost(btree_map = "string, message", tag = "1")]
    pub by_uid: BTreeMap<String, Unprepared>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Unprepared {
    #[prost(string, tag = "1")]
    pub error: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct HealthList {
    #[prost(message, repeated, tag = "1")]
    pub devices: Vec<Health>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Health {
    #[prost(message, optional, tag = "1")]
    pub device: Option<DeviceName>,
    #[prost(int32, tag = "2")]
    pub health: i32,
    /// In seconds since 1970.
    #[prost(int64, tag = "3")]
    pub checked_at: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct DeviceName {
    #[prost(string, tag = "1")]
    pub pool: String,
    #[prost(string, tag = "2")]
    pub name: String,
}
