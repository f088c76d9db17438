//! `gpuyard cdi generate`, and the agent's upkeep of specs.

use gpuyard_core::model::gpu::Inventory;
use gpuyard_sim::install::Layout;
use serde_json::{Value, json};

use crate::Sim;

#[test]
fn the_spec_names_the_machines_own_paths_and_no_privileged_hook() {
    let sim = Sim::new("t4*2", Layout::Debian);
    let text = String::from_utf8(sim.gpuyard("cdi generate").stdout).unwrap();
    let spec: Value = serde_json::from_str(&text).unwrap();
    let column = |list: &Value, name: &str| {
        Value::from_iter(list.as_array().unwrap().iter().map(|item| item[name].clone()))
    };
    let nodes = &spec["devices"][0]["containerEdits"]["deviceNodes"];
    let by_path =
        ["card", "render"].map(|kind| format!("/dev/dri/by-path/pci-0000:1a:00.0-{kind}"));
    let (card, render) = ("/dev/dri/card2", "/dev/dri/renderD129");
    assert_eq!(
        column(nodes, "path"),
        json!([by_path[0], by_path[1], card, render, "/dev/nvidia1"])
    );
    assert_eq!(column(nodes, "hostPath"), json!([card, render, null, null, null]));

    let mounts = spec["containerEdits"]["mounts"].as_array().unwrap();
    let is_there = |mount: &Value| {
        mount["type"] == "tmpfs" || sim.root().exists(mount["hostPath"].as_str().unwrap())
    };
    assert!(mounts.len() > 54 && mounts.iter().all(is_there));
    assert_eq!(column(&spec["containerEdits"]["hooks"], "hookName"), json!(["startContainer"]));
    assert!(spec["cdiVersion"] == "0.5.0" && !text.contains(sim.dir().to_str().unwrap()));
}

#[test]
fn nvidias_spec_is_left_alone_and_not_contested() {
    let sim = Sim::new("t4", Layout::Ubuntu);
    let (root, theirs) = (sim.root(), "kind: nvidia.com/gpu\n");
    let inventory: Inventory = serde_json::from_value(
        json!({ "driver_version": "1.0", "gpus": [], "links": [], "unreadable": [] }),
    )
    .unwrap();
    let refresh = || {
        gpuyard_host::cdi::refresh(&root, &sim.resources(), &inventory)
            .map(|()| root.list("/run/cdi"))
            .unwrap()
    };
    assert_eq!(refresh(), ["gpuyard.json"]);
    root.write("/run/cdi/nvidia.yaml", theirs).unwrap();
    assert_eq!(
        (refresh(), root.read("/run/cdi/nvidia.yaml").unwrap()),
        (vec!["nvidia.yaml".into()], theirs.into())
    );
}

#[test]
fn a_user_who_cannot_store_the_hook_gets_a_spec_without_it() {
    let sim = Sim::new("t4", Layout::Ubuntu);
    // Unlike a mode, a file in the way stops root too.
    sim.root().write("/var/lib/gpuyard", "").unwrap();
    let output = sim.gpuyard("cdi generate");
    let [spec, note] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success() && note.contains("has no hook"), "{note}");
    assert!(spec.contains("libcuda.so.1") && !spec.contains("gpuyard/"), "{spec}");
}
