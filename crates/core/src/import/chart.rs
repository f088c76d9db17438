//! Tells whose Helm values a document has. The charts share keys, but not defaults: only the operator installs a driver.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::{Import, dra, hami, operator, yaml};

/// In the order in which they are read, so that a plugin beside the operator has the last word on its own part.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Chart {
    Operator,
    Plugin,
    Hami,
    Dra,
}

#[derive(Debug, PartialEq)]
pub(super) struct Values {
    /// Absent where the keys do not tell.
    chart: Option<Chart>,
    file: String,
    document: Value,
    /// They stood in a release's own object, and override those that it refers to.
    pub(super) is_inline: bool,
}

/// Each chart's names, and the keys that mark its values. The first chart that has a mark counts.
const CHARTS: [(Chart, &str, &str); 4] = [
    (
        Chart::Dra,
        "nvidia-dra-driver-gpu dra-driver-nvidia-gpu",
        "gpuResourcesEnabledOverride consumableShares kubeletPlugin nvidiaCDIHookPath resources/gpus resources/computeDomains",
    ),
    (
        Chart::Hami,
        "hami",
        "scheduler schedulerName resourceMem resourceCores devices mockDevicePlugin global/gpuHookPath \
         devicePlugin/deviceSplitCount devicePlugin/deviceMemoryScaling devicePlugin/deviceCoreScaling \
         devicePlugin/nvidiaNodeSelector devicePlugin/nvidianodeSelector devicePlugin/migStrategy devicePlugin/pluginPath \
         devicePlugin/libPath devicePlugin/runtimeClassName devicePlugin/nvidiaDriverRoot devicePlugin/nodeConfiguration",
    ),
    (
        Chart::Operator,
        "gpu-operator",
        "driver toolkit operator mig migManager daemonsets dcgm dcgmExporter validator hostPaths gdrcopy gds platform psa \
         nodeStatusExporter sandboxWorkloads vgpuManager vfioManager node-feature-discovery cdi/enabled \
         devicePlugin/config devicePlugin/env devicePlugin/version",
    ),
    (
        Chart::Plugin,
        "nvidia-device-plugin",
        "config migStrategy nvidiaDriverRoot deviceListStrategy deviceIDStrategy deviceDiscoveryStrategy failOnInitError \
         compatWithCPUManager mofedEnabled gdsEnabled gdrcopyEnabled runtimeClassName allowDefaultNamespace mps \
         nodeSelector affinity tolerations priorityClassName",
    ),
];
/// Keys that more than one of the charts has.
const SHARED: [&str; 4] = ["gfd", "nfd", "cdi", "devicePlugin"];

impl Chart {
    /// `name` may be a path or a URL that ends in the chart's name.
    pub(super) fn named(name: &str) -> Option<Self> {
        let last = name.trim_end_matches('/').rsplit('/').next()?;
        CHARTS.iter().find(|(_, names, _)| names.split(' ').any(|it| it == last)).map(|it| it.0)
    }

    fn by_keys(values: &Value) -> Option<Self> {
        let has = |mark| values.pointer(&format!("/{mark}")).is_some();
        CHARTS.iter().find(|(_, _, marks)| marks.split(' ').any(has)).map(|it| it.0)
    }
}

/// Whether a name that the user has chosen may stand for one of the charts, and not for another of NVIDIA's.
pub(super) fn may_be_named(name: &str) -> bool {
    let has = |words: &[&str]| words.iter().any(|it| name.to_lowercase().contains(it));
    has(&["gpu", "nvidia", "nvdp", "hami"]) && !has(&["network", "dcgm", "exporter", "nim"])
}

/// The charts that an umbrella chart has as dependencies. One under an alias is known by its keys.
fn dependencies(values: &Value) -> Vec<(String, Chart)> {
    let of = |(key, value): (&String, &Value)| {
        let is_alias = may_be_named(key);
        let chart = Chart::named(key).or_else(|| Chart::by_keys(value).filter(|_| is_alias))?;
        Some((key.clone(), chart))
    };
    values.as_object().into_iter().flatten().filter_map(of).collect()
}

pub(super) fn is_values(document: &Value) -> bool {
    Chart::by_keys(document).is_some()
        || check_keys(document).is_err()
        || SHARED.iter().any(|key| document.get(key).is_some())
        || !dependencies(document).is_empty()
}

pub(super) fn add(
    import: &mut Import,
    file: &str,
    chart: Option<Chart>,
    mut document: Value,
) -> Result<()> {
    let mut inner = dependencies(&document);
    // A wrapper often has the name of the chart that it wraps.
    inner.retain(|(key, _)| chart.is_none() || Chart::named(key).is_some());
    if inner.is_empty() {
        check_keys(&document)?;
        if !(document.is_object() && (chart.is_some() || is_values(&document))) {
            bail!("its values are not those of NVIDIA's or HAMi's charts");
        }
        let chart = chart.or_else(|| Chart::by_keys(&document));
        import.pending.charts.push(Values { chart, file: file.into(), document, is_inline: false });
        return Ok(());
    }
    for (key, chart) in inner {
        let mut values = yaml::take(&mut document, &key).unwrap_or(json!({}));
        match yaml::take_switch(&mut values, "enabled")? {
            Some(false) => import.leave_out(key, "it is switched off"),
            _ => add(import, file, Some(chart), values)?,
        }
    }
    for key in document.as_object().into_iter().flat_map(|rest| rest.keys()) {
        import.leave_out(key.clone(), "it belongs to another chart");
    }
    Ok(())
}

/// Helm takes a slip of the pen for a key that it does not know, and so installs a driver that was meant to be off.
fn check_keys(values: &Value) -> Result<()> {
    for (key, value) in values.as_object().into_iter().flatten() {
        let is_dotted = key.starts_with("driver.") || key.starts_with("mig.");
        let is_no_map = key == "driver"
            && !value.is_object()
            && (!value.is_null() || values.get("enabled").is_some());
        let has_other_case =
            |key: &str, meant: &str| key != meant && key.eq_ignore_ascii_case(meant);
        let mut inner = value.as_object().into_iter().flat_map(|it| it.keys());
        if is_dotted
            || is_no_map
            || has_other_case(key, "driver")
            || inner.any(|it| has_other_case(it, "enabled"))
        {
            bail!(
                "Helm would not read its key {key} as it is meant; write such a setting as `driver: {{ enabled: false }}`"
            );
        }
    }
    Ok(())
}

/// Several files of one chart are merged first, so that a later one does not bring the defaults back.
pub(super) fn read_all(import: &mut Import) -> Result<()> {
    let mut all = std::mem::take(&mut import.pending.charts);
    all.sort_by_key(|it| it.is_inline);
    let known = all.iter().find_map(|it| it.chart);
    if let (None, Some(Values { file, .. })) = (known, all.first()) {
        import.leave_out(
            format!("the chart of {file}"),
            "its keys do not tell, so no driver is installed; if it is the GPU Operator's, add driver.enabled to it",
        );
    }
    for chart in [Chart::Operator, Chart::Plugin, Chart::Hami, Chart::Dra] {
        let (mut merged, mut files) = (json!({}), Vec::new());
        for values in all.iter().filter(|it| it.chart.or(known).unwrap_or(Chart::Plugin) == chart) {
            yaml::merge(&mut merged, values.document.clone());
            files.push(&*values.file);
        }
        files.dedup();
        let read = match chart {
            _ if files.is_empty() => continue,
            Chart::Operator => operator::read,
            Chart::Plugin => operator::read_plugins,
            Chart::Hami => hami::read,
            Chart::Dra => dra::read,
        };
        read(import, merged).with_context(|| files.join(", "))?;
        if import.get("policy.driver.enabled").is_none() {
            import.set("policy.driver.enabled", false);
        }
    }
    Ok(())
}
