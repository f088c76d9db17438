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
        [&json!(2), &json!("none"), &Value::Null]
    );
    assert_eq!(
        policy["pools"][0]["nodeSelector"],
        json!({ "nvidia.com/device-plugin.config": "sliced" })
    );
    assert_eq!(policy["pools"][0]["timeSlicing"]["resources"][0]["replicas"], 4);
    assert_eq!(
        settings(&import),
        [
            "driver.upgradePolicy.maxUnavailable",
            "driver.licensingConfig",
            "sliced: flags.failOnInitError",
            "mps: sharing.mps"
        ]
    );
    assert!(settings(&of(&[CLUSTER_POLICY]).unwrap()).contains(&"devicePlugin.config.name"));
}

#[test]
fn the_dra_drivers_values_turn_dra_on() {
    let import = of(&["nvidiaDriverRoot: /opt/nvidia\ngpuResourcesEnabledOverride: true\nconsumableShares: 4\nlogVerbosity: 6"]).unwrap();
    assert_eq!(
        json!(import.values),
        json!({ "policy": { "dra": true, "driver": { "enabled": false } }, "driverRoot": "/opt/nvidia" })
    );
    assert_eq!(settings(&import), ["consumableShares", "resources.computeDomains", "logVerbosity"]);
    let import =
        of(&["resources: {gpus: {enabled: false}, computeDomains: {enabled: false}}"]).unwrap();
    assert_eq!(
        (json!(import.values), settings(&import).len()),
        (json!({ "policy": { "dra": false, "driver": { "enabled": false } } }), 0)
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
        ("# a\u{a0}\ndriver:\n\u{a0}\u{a0}enabled: false", "line 3 has a no-break"),
        ("driver:\n  enabled: false\u{200b}", "(U+200B)"),
        ("driver: {enabled: 0}", "driver.enabled is 0; give true or false"),
        ("driver:\n  enabled:false", "would not read its key driver"),
        ("driver:\nenabled: false", "would not read its key driver"),
        ("Driver: {enabled: false}", "would not read its key Driver"),
        ("driver.enabled: false", "would not read its key driver.enabled"),
        ("driver: {version: 550.90}", "put quotes round driver.version"),
        ("name: x", "not a device plugin's config"),
        (&CONFIG.replace('4', "0"), "1 to 256 replicas"),
        (&CONFIG.replace("mixed", "both"), "give none, single or mixed"),
    ] {
        let error = format!("{:#}", of(&[text]).unwrap_err());
        assert!(error.starts_with("file: ") && error.contains(complaint), "{error}");
    }
}

/// The values at some paths, as JSON with spaces between.
fn at(texts: &[&str], paths: &str) -> String {
    let import = of(texts).unwrap();
    Vec::from_iter(paths.split(' ').map(|path| json!(import.get(path)).to_string())).join(" ")
}

#[test]
fn only_the_operator_installs_a_driver() {
    for (texts, wanted) in [
        (&["toolkit: {enabled: false}"][..], r#"true "single""#),
        (&["runtimeClassName: nvidia\ngfd: {enabled: true}"], r#"false "none""#),
        (&["devicePlugin: {deviceSplitCount: 6}"], r#"false "none""#),
        (&["gfd: {enabled: true}"], r#"false "none""#),
        (&["gfd: {enabled: true}", "mig: {strategy: mixed}"], r#"true "mixed""#),
        (&["driver: {enabled: 'False'}", "mig: {strategy: mixed}"], r#"false "mixed""#),
        (&["migStrategy: mixed", "devicePlugin: {enabled: false}\ndriver: {}"], r#"true "mixed""#),
    ] {
        assert_eq!(at(texts, "policy.driver.enabled policy.migStrategy"), wanted, "{texts:?}");
    }
}

#[test]
fn values_are_found_in_whatever_holds_them() {
    let values = json!({ "driver": { "enabled": false }, "mig": { "strategy": "mixed" } });
    let parameters = json!([{ "name": "driver.enabled", "value": "false" }]);
    let helm = json!({ "values": "mig: {strategy: mixed}", "parameters": parameters });
    let object = |kind, spec| json!({ "kind": kind, "metadata": { "name": "gpus" }, "spec": spec });
    for document in [
        json!({ "gpu-operator": values, "redis": { "nodeSelector": { "a": "b" } } }),
        json!({ "gpuStack": values, "nvidia-device-plugin": { "enabled": false } }),
        object("HelmRelease", json!({ "chartRef": { "name": "x" }, "values": values })),
        object(
            "Application",
            json!({ "sources": [{ "ref": "git" }, { "chart": "gpu-operator", "helm": helm }] }),
        ),
        object(
            "Application",
            json!({ "source": { "helm": { "valuesObject": { "gpu-operator": values } } } }),
        ),
        object(
            "Application",
            json!({ "source": { "path": "x/gpu-operator", "helm": { "valuesObject": { "gpu-operator": values } } } }),
        ),
        object(
            "HelmChart",
            json!({ "chart": "nvidia/gpu-operator", "valuesContent": values.to_string() }),
        ),
    ] {
        let found = at(&[&document.to_string()], "policy.driver.enabled policy.migStrategy agent");
        assert_eq!(found, r#"false "mixed" null"#, "{document}");
    }
}

#[test]
fn a_config_reaches_the_nodes_and_has_the_say_that_it_had() {
    let configs = json!({ "four": CONFIG });
    let operator =
        |default| json!({ "devicePlugin": { "config": { "default": default, "data": configs } } });
    let map = json!({ "kind": "ConfigMap", "data": configs });
    for (document, wanted, note) in [
        (operator(""), r#""single" null"#, "four: flags.migStrategy"),
        (operator("four"), r#""single" true"#, "four: flags.migStrategy"),
        (operator("typo"), r#""single" null"#, "the default config typo"),
        (json!({ "config": { "map": configs } }), r#""mixed" true"#, "four: flags.failOnInitError"),
        (map, r#""mixed" true"#, "the nodes of the config four"),
    ] {
        let text = document.to_string();
        assert_eq!(at(&[&text], "policy.migStrategy policy.timeSlicing.renameByDefault"), wanted);
        let import = of(&[&text]).unwrap();
        assert_eq!(import.get("policy.pools").is_some(), wanted.ends_with("null"));
        assert!(settings(&import).contains(&note), "{:?}", import.left_out);
    }
}

#[test]
fn labels_and_selectors_carry_over_and_the_rest_is_listed() {
    let monitor = "dcgmExporter: {env: [1], serviceMonitor: {additionalLabels: {release: 1}}}";
    assert_eq!(at(&[monitor], "metrics"), r#"{"labels":{"release":"1"},"serviceMonitor":true}"#);
    assert!(of(&[monitor]).unwrap().left_out[0].reason.ends_with("(not carried: env)"));
    assert_eq!(at(&["nodeSelector: {a.b/c: true}"], "agent.nodeSelector"), r#"{"a.b/c":"true"}"#);
    let hami = "devicePlugin: {nvidiaNodeSelector: {gpu: null, a: on}}";
    assert_eq!(at(&[hami], "agent.nodeSelector"), r#"{"a":"on"}"#);
}

#[test]
fn driver_objects_become_pools_that_keep_their_configs() {
    let values = json!({
        "driver": { "usePrecompiled": true, "nvidiaDriverCRD": { "enabled": true, "deployDefaultCR": false } },
        "devicePlugin": { "config": { "data": { "four": CONFIG } } },
    });
    let object = "kind: NVIDIADriver\nmetadata: {name: old}\nspec: {version: 580.95.05, nodeSelector: {pool: v100}}";
    let import = of(&[object, &values.to_string()]).unwrap();
    let policy = &import.values["policy"];
    let names = policy["pools"].as_array().unwrap().iter().map(|it| text(&it["name"]));
    assert_eq!(Vec::from_iter(names), ["old-four", "old", "four"]);
    assert_eq!(policy["driver"]["enabled"], false);
    let both = &policy["pools"][0];
    assert_eq!(both["driver"], json!({ "enabled": true, "version": "580.95.05" }));
    assert_eq!(
        both["nodeSelector"],
        json!({ "pool": "v100", "nvidia.com/device-plugin.config": "four" })
    );
    assert!(settings(&of(&[&values.to_string()]).unwrap()).contains(&"the NVIDIADriver objects"));
}

#[test]
fn only_the_config_map_that_is_named_counts() {
    let map =
        json!({ "kind": "ConfigMap", "metadata": { "name": "old" }, "data": { "plain": CONFIG } });
    let import = of(&[CLUSTER_POLICY, &map.to_string()]).unwrap();
    assert_eq!(import.get("policy.timeSlicing"), None);
    assert!(settings(&import).ends_with(&["the ConfigMap old", "devicePlugin.config.name"]));
}

#[test]
fn a_result_is_never_empty() {
    for text in [
        "kind: Deployment",
        "kind: ClusterPolicy\napiVersion: kyverno.io/v1",
        "kind: Application\nspec: {source: {path: gpu-operator}}",
        "kind: HelmChart\nspec: {chart: nvidia/network-operator, values: {operator: {a: 1}}}",
        "version: v1",
        "kind: HelmRelease\nspec: {values: {nodeSelector: {a: b}}}",
    ] {
        assert!(of(&[text]).unwrap_err().to_string().starts_with("no setting carries over"));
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
