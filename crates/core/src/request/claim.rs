//! A ResourceClaim, as far as it concerns NVIDIA's cards.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use super::{Memory, Part, Request, ShareRequest, dialect::Quantities, quantity};
use crate::model::mig::InstanceRequest;
use crate::model::{
    allocation::Steps,
    resource::{DRA_DRIVER, MIG_CLASS},
    units::Mib,
};

/// A device's capacities: its memory in bytes, and the percent of its time.
pub const MEMORY: &str = "memory";
pub const COMPUTE: &str = "compute";
/// The selector of a card that takes shares.
pub(super) const IS_SHAREABLE: &str = "device.allowMultipleAllocations";
/// The most devices of one claim. Kubernetes' own quota counts a request for all devices as that many.
const MAX_DEVICES: u32 = 32;
/// No profile has this size, so it counts as all of a card.
const ANY_INSTANCE: InstanceRequest = InstanceRequest::AtLeast(Mib(u32::MAX as u64));

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Claim {
    spec: Spec,
    status: Status,
}

/// One container's use of a claim.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ClaimUse {
    pub claim: String,
    /// Empty for a claim that the pod has, and none of its containers.
    pub container: String,
    /// Absent where it gets the devices of all requests.
    pub request: Option<String>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Spec {
    devices: Requests,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Requests {
    requests: Vec<Choice>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Choice {
    exactly: Option<Ask>,
    first_available: Vec<Ask>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Ask {
    device_class_name: String,
    allocation_mode: String,
    count: u32,
    admin_access: bool,
    capacity: Capacity,
    selectors: Vec<Value>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Capacity {
    requests: Quantities,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Status {
    allocation: Option<Allocated>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Allocated {
    devices: Results,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Results {
    results: Vec<Given>,
    /// The class's come before the claim's.
    config: Vec<Config>,
}

/// One device that the scheduler has allocated.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Given {
    request: String,
    driver: String,
    pub pool: String,
    pub device: String,
    /// It is for a monitor, which takes the device from nobody.
    pub admin_access: bool,
    consumed_capacity: Quantities,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Config {
    requests: Vec<String>,
    opaque: Opaque,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Opaque {
    driver: String,
    parameters: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Parameters {
    api_version: String,
    kind: String,
    sharing: Option<Sharing>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Sharing {
    strategy: String,
    time_slicing_config: Option<TimeSlicing>,
    mps_config: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TimeSlicing {
    #[serde(default)]
    interval: TimeSlice,
}

/// How long a card stays with one process. The numbers are `nvidia-smi`'s.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
pub enum TimeSlice {
    #[default]
    Default = 0,
    Short = 1,
    Medium = 2,
    Long = 3,
}

pub(super) fn compare(memory: Mib) -> String {
    format!("device.capacity['{DRA_DRIVER}'].{MEMORY}.compareTo(quantity('{memory}Mi'))")
}

/// A node lists its smallest devices first, so a size gets the smallest that has it.
pub(super) fn selector_for(request: InstanceRequest) -> String {
    match request {
        InstanceRequest::Profile(name) => {
            format!("device.attributes['{DRA_DRIVER}'].profile == '{name}'")
        }
        InstanceRequest::AtLeast(memory) => format!("{} >= 0", compare(memory)),
    }
}

impl Ask {
    fn count(&self) -> u32 {
        if self.allocation_mode == "All" { MAX_DEVICES } else { self.count.clamp(1, MAX_DEVICES) }
    }

    /// Only a selector that is just as [`selector_for`] writes it tells. Any other might let in a whole card.
    fn instance(&self) -> Option<InstanceRequest> {
        self.selectors.iter().find_map(|selector| {
            let test = selector["cel"]["expression"].as_str()?.trim().replace('"', "'");
            let value = test.rsplit('\'').nth(1)?;
            let size =
                || Some(InstanceRequest::AtLeast(Mib(value.strip_suffix("Mi")?.parse().ok()?)));
            let request = value.parse().ok().map(InstanceRequest::Profile).or_else(size)?;
            (selector_for(request) == test).then_some(request)
        })
    }
}

impl Claim {
    fn is_allocated(&self) -> bool {
        self.status.allocation.is_some()
    }

    /// The devices that it has of this driver.
    pub fn given(&self) -> impl Iterator<Item = &Given> {
        let all = self.status.allocation.iter().flat_map(|it| &it.devices.results);
        all.filter(|given| given.driver == DRA_DRIVER)
    }

    fn asks(&self) -> impl Iterator<Item = &Ask> {
        let choices = self.spec.devices.requests.iter();
        choices.filter_map(|choice| choice.exactly.as_ref().or(choice.first_available.first()))
    }

    pub fn is_for_gpus(&self) -> bool {
        let is_ours = |ask: &Ask| [DRA_DRIVER, MIG_CLASS].contains(&&*ask.device_class_name);
        self.asks().any(is_ours) || self.given().next().is_some()
    }

    /// The cards that it has, or else those that it asks for first. MIG instances always count as they were asked for.
    pub fn request(&self) -> Request {
        let asked = self.asks().filter(|_| !self.is_allocated());
        let asked = asked.filter(|ask| ask.device_class_name == DRA_DRIVER && !ask.admin_access);
        let asked = asked.map(|ask| (ask.count(), &ask.capacity.requests));
        let given = self.given().filter(|it| !it.admin_access && !it.device.contains("-mig-"));
        let mut request = Request::default();
        for (cards, amounts) in asked.chain(given.map(|it| (1, &it.consumed_capacity))) {
            match share_in(amounts) {
                Some((Mib(mib), compute)) => request.parts.push(Part {
                    share: ShareRequest { cards, memory: Memory::Mib(mib), compute },
                    steps: Steps::ONLY,
                }),
                None => request.whole += cards,
            }
        }
        for choice in &self.spec.devices.requests {
            let all = choice.exactly.iter().chain(&choice.first_available);
            let counts = all.filter(|it| it.device_class_name == MIG_CLASS && !it.admin_access);
            let Some(cards) = counts.map(Ask::count).max() else { continue };
            let instance = choice.exactly.as_ref().and_then(Ask::instance).unwrap_or(ANY_INSTANCE);
            request.parts.push(Part {
                share: ShareRequest { cards, memory: Memory::Instance(instance), compute: 0 },
                steps: Steps::ONLY,
            });
        }
        request
    }

    /// Whether it asks for a share in a way that a card which takes none can meet, by going to it whole.
    pub fn may_get_whole_cards(&self) -> bool {
        let insists = |selector: &Value| {
            let test = selector["cel"]["expression"].as_str().unwrap_or_default();
            test.starts_with(IS_SHAREABLE)
                && !test.contains(['|', '?'])
                && matches!(test[IS_SHAREABLE.len()..].split_whitespace().next(), None | Some("&&"))
        };
        let is_loose = |ask: &Ask| {
            !ask.capacity.requests.contains_key(COMPUTE) && !ask.selectors.iter().any(insists)
        };
        !self.is_allocated() && self.asks().any(is_loose)
    }

    /// Whether it has a config that is not served, for which no waiting helps.
    pub fn is_refused(&self) -> bool {
        self.given().any(|given| self.time_slice(given).is_err())
    }

    /// What the claim's config wants for one of its devices. An error tells of a config that is not served.
    pub fn time_slice(&self, given: &Given) -> Result<TimeSlice> {
        let applies = |config: &&Config| {
            let names = |request: &String| *request == given.request || request == given.request();
            config.opaque.driver == DRA_DRIVER
                && (config.requests.is_empty() || config.requests.iter().any(names))
        };
        let mut configs = self.status.allocation.iter().flat_map(|it| &it.devices.config);
        configs.rfind(applies).map_or(Ok(TimeSlice::Default), |config| {
            read(&config.opaque.parameters)
                .with_context(|| format!("the config of its request {}", given.request()))
        })
    }
}

impl Given {
    /// The name by which containers ask for it, which leaves out that of an alternative.
    pub fn request(&self) -> &str {
        self.request.split('/').next().unwrap_or_default()
    }

    /// Its memory and the percent of the time. Nothing for a device that cannot be shared.
    pub fn share(&self) -> Option<(Mib, u32)> {
        share_in(&self.consumed_capacity)
    }
}

fn share_in(amounts: &BTreeMap<String, String>) -> Option<(Mib, u32)> {
    let amount = |name| Some(quantity::milli(amounts.get(name)?)?.div_ceil(1000));
    let percent = amount(COMPUTE).map_or(0, |percent| percent.min(100) as u32);
    Some((Mib(amount(MEMORY)?.div_ceil(1 << 20)), percent))
}

fn read(parameters: &Value) -> Result<TimeSlice> {
    ensure!(
        parameters["kind"] != "VfioDeviceConfig",
        "gpuyard passes no card to a virtual machine; take the VfioDeviceConfig out"
    );
    let Parameters { api_version, kind, sharing } = Parameters::deserialize(parameters)?;
    ensure!(
        api_version == "resource.nvidia.com/v1beta1"
            && ["GpuConfig", "MigDeviceConfig"].contains(&&*kind),
        "it is a {kind} of {api_version}; write a GpuConfig or a MigDeviceConfig of resource.nvidia.com/v1beta1"
    );
    let Some(Sharing { strategy, time_slicing_config, mps_config }) = sharing else {
        return Ok(TimeSlice::Default);
    };
    match &*strategy {
        "TimeSlicing" if mps_config.is_none() => {
            Ok(time_slicing_config.map_or(TimeSlice::Default, |config| config.interval))
        }
        "TimeSlicing" | "MPS" => bail!(
            "gpuyard runs no MPS; take the config out, and ask for memory and compute under capacity.requests"
        ),
        other => bail!("its sharing.strategy is {other:?}; write TimeSlicing"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_last_config_that_names_a_request_counts() {
        let config = |requests: &[&str], driver: &str, sharing: Value| {
            let parameters = json!({ "apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": sharing });
            json!({ "requests": requests, "opaque": { "driver": driver, "parameters": parameters } })
        };
        let slicing = |interval| json!({ "strategy": "TimeSlicing", "timeSlicingConfig": { "interval": interval } });
        let results = ["a", "b/first", "c", "d", "e"]
            .map(|name| json!({ "request": name, "driver": DRA_DRIVER }));
        let config = [
            config(&[], DRA_DRIVER, slicing("Short")),
            config(&["b"], DRA_DRIVER, slicing("Long")),
            config(&["c"], DRA_DRIVER, json!({ "strategy": "MPS" })),
            config(&["d"], DRA_DRIVER, slicing("long")),
            config(&["e"], DRA_DRIVER, json!({ "strategy": "TimeSlicing", "interval": "Long" })),
            config(&[], "other.example", json!("anything")),
        ];
        let claim: Claim = from_value(json!({ "status": { "allocation": { "devices": { "results": results, "config": config } } } })).unwrap();
        let wanted =
            ["Short", "Long", "runs no MPS", "unknown variant `long`", "unknown field `interval`"];
        assert_eq!(claim.given().count(), wanted.len());
        for (given, wanted) in claim.given().zip(wanted) {
            let found =
                format!("{:?}", claim.time_slice(given).map_err(|error| format!("{error:#}")));
            assert!(found.contains(wanted), "{found}");
        }
    }

    #[test]
    fn a_claim_counts_as_what_it_has_got() {
        let ask = json!({ "deviceClassName": DRA_DRIVER, "count": 2, "capacity": { "requests": { "memory": "1G" } } });
        let mut claim = json!({ "spec": { "devices": { "requests": [{ "exactly": ask }, { "exactly": { "deviceClassName": "nic" } }] } } });
        let request = |claim: &Value| Claim::deserialize(claim).unwrap().request();
        let asked = request(&claim);
        assert_eq!(
            (asked.whole, asked.parts[0].share),
            (0, ShareRequest { cards: 2, memory: Memory::Mib(954), compute: 0 })
        );
        // Cards that cannot be shared are given whole.
        let results =
            ["gpu-0", "gpu-1"].map(|name| json!({ "driver": DRA_DRIVER, "device": name }));
        claim["status"]["allocation"]["devices"]["results"] = json!(results);
        assert_eq!(request(&claim), Request { whole: 2, ..Request::default() });
    }

    #[test]
    fn an_instance_counts_as_its_profile_only_where_no_other_can_be_given() {
        let request = |test: String| {
            let ask = json!({ "deviceClassName": MIG_CLASS, "selectors": [{ "cel": { "expression": test } }] });
            let claim = json!({ "spec": { "devices": { "requests": [{ "exactly": ask }] } } });
            let request = Claim::deserialize(claim).unwrap().request();
            (request.whole, request.parts.first().and_then(|it| it.share.memory.instance()))
        };
        for it in
            [InstanceRequest::Profile("1g.10gb".parse().unwrap()), InstanceRequest::AtLeast(Mib(9))]
        {
            assert_eq!(request(selector_for(it)), (0, Some(it)));
            assert_eq!(request(format!("true || {}", selector_for(it))), (0, Some(ANY_INSTANCE)));
        }
    }
}
