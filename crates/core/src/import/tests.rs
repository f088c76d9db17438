use proptest::prelude::*;

use super::*;
use crate::fixtures::seeded;

const CONFIG: &str = "version: v1
flags: { migStrategy: mixed, failOnInitError: true }
sharing:
  timeSlicing:
    renameByDefault: true
    resources: [{ name: gpu, replicas: 4 }]
";

const CLUSTER_POLICY: &str = "kind: ClusterPolicy
spec:
  driver:
    version: 580
    usePrecompiled: true
    repository: mirror.example.com/nvidia
    env: [{ name: HTTPS_PROXY, value: 'http://proxy:3128' }]
    rdma: { enabled: false, useHostMofed: false }
    licensingConfig: { secretName: grid }
    upgradePolicy: { maxParallelUpgrades: 2, maxUnavailable: 25% }
  devicePlugin: { config: { name: configs, default: plain } }
  migManager: { enabled: true }
  vgpuManager: { enabled: false, image: x }
";

fn of(texts: &[&str]) -> Result<Import> {
    import(&Vec::from_iter(texts.iter().map(|&text| ("file".into(), text.into()))))
}

fn settings(import: &Import) -> Vec<&str> {
    import.left_out.iter().map(|left| &*left.setting).collect()
}

#[test]
fn a_plugins_config_becomes_the_policy() {
    let import = of(&[CONFIG]).unwrap();
    let slicing = json!({ "renameByDefault": true, "resources": [{ "name": "nvidia.com/gpu", "replicas": 4 }] });
    assert_eq!(import.values["policy"], json!({ "migStrategy": "mixed", "timeSlicing": slicing }));
    assert_eq!(settings(&import), ["flags.failOnInitError"]);
    let saved = format!("\u{feff}USER-SUPPLIED VALUES:\r\n{}", CONFIG.replace('\n', "\r\n"));
    assert_eq!(of(&[&saved]).unwrap(), import);
}

#[test]
fn a_config_map_becomes_pools() {
    let map = json!({ "kind": "ConfigMap", "data": { "plain": "version: v1", "sliced": CONFIG, "mps": "sharing: { mps: { resources: [1] } }" } });
    let import = of(&[CLUSTER_POLICY, &map.to_string()]).unwrap();
    let policy = &import.values["policy"];
    let env = json!({ "HTTPS_PROXY": "http://proxy:3128" });
    assert_eq!(
        policy["driver"],
        json!({ "enabled": true, "precompiled": true, "version": "580", "repository": "mirror.example.com/nvidia/driver", "env": env })
    );
    assert_eq!(
        [&policy["maxUnavailable"], &policy["migStrategy"], &policy["timeSlicing"]],
        [&json!(2), &json!("single"), &Value::Null]
    );
    assert_eq!(
        policy["pools"][0]["nodeSelector"],
        json!({ "nvidia.com/device-plugin.config": "sliced" })
    );
    assert_eq!(policy["pools"][0]["timeSlicing"]["resources"][0]["replicas"], 4);
    assert_eq!(
        settings(&import),
        ["driver.licensingConfig", "sliced: flags.failOnInitError", "mps: sharing.mps"]
    );
    assert!(settings(&of(&[CLUSTER_POLICY]).unwrap()).contains(&"devicePlugin.config.name"));
}

#[test]
fn the_dra_drivers_values_turn_dra_on() {
    let import = of(&["nvidiaDriverRoot: /opt/nvidia\ngpuResourcesEnabledOverride: true\nconsumableShares: 4\nlogVerbosity: 6"]).unwrap();
    assert_eq!(
        json!(import.values),
        json!({ "policy": { "dra": true }, "driverRoot": "/opt/nvidia" })
    );
    assert_eq!(settings(&import), ["consumableShares", "resources.computeDomains", "logVerbosity"]);
    let import =
        of(&["resources: {gpus: {enabled: false}, computeDomains: {enabled: false}}"]).unwrap();
    assert_eq!(
        (json!(import.values), settings(&import).len()),
        (json!({ "policy": { "dra": false } }), 0)
    );
}

#[test]
fn mig_parteds_configs_become_layouts() {
    let file = "version: v1\nmig-configs:\n  all-1g.5gb:\n  - {devices: [0], device-filter: 0x20B010DE, mig-enabled: true, mig-devices: {1g.5gb: 7}}\n  - {devices: all, mig-enabled: false}";
    let rules = json!([{ "enabled": true, "cards": [0], "deviceFilter": ["0x20B010DE"], "instances": { "1g.5gb": 7 } }, { "enabled": false }]);
    let config_map = json!({ "kind": "ConfigMap", "data": { "config.yaml": file } }).to_string();
    let values = "migManager: {config: {name: own}}";
    for files in [&[file][..], &[values, &config_map]] {
        let import = of(files).unwrap();
        assert_eq!(
            import.values["policy"]["mig"],
            json!({ "layouts": { "all-1g.5gb": rules }, "followLabel": true })
        );
        assert_eq!(import.left_out, []);
    }
    assert_eq!(settings(&of(&[values]).unwrap()), ["migManager.config.name"]);
}

#[test]
fn bad_input_is_named() {
    for (text, complaint) in [
        ("# nothing", "it is empty"),
        ("a: [", "neither YAML nor JSON"),
        ("name: x", "not a device plugin's config"),
        (&CONFIG.replace('4', "0"), "1 to 256 replicas"),
        (&CONFIG.replace("mixed", "both"), "give none, single or mixed"),
    ] {
        let error = format!("{:#}", of(&[text]).unwrap_err());
        assert!(error.starts_with("file: ") && error.contains(complaint), "{error}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_value_of_any_type_is_read_or_refused(at in 0..40_usize, value in "null|1|x|true|\\[1]|\\{a: 1}") {
        let mut lines = Vec::from_iter(format!("{CONFIG}---\n{CLUSTER_POLICY}").lines().map(String::from));
        let at = at % lines.len();
        lines[at] = format!("{}: {value}", lines[at].split(':').next().unwrap());
        if let Ok(import) = of(&[&lines.join("\n")]) {
            prop_assert!(import.values["policy"].is_object());
        }
    }
}
