//! The pod annotation by which NRI's default validator refuses a container while a plugin is away.
//!
//! containerd 2.2 and CRI-O 1.34 have that validator, but it is off unless the admin turns it on.

use serde_json::{Value, json};

use super::{MARKER, NRI_PLUGIN};

const KEY: &str = "required-plugins.noderesource.dev";
/// What follows a key's slash can have 63 bytes.
const MAX_NAME_BYTES: usize = 63 - "container.".len();
/// A longer list is left as it is, since YAML's aliases can blow it up.
const MAX_LIST_BYTES: usize = 1024;

/// Adds gpuyard to the list of each container that has a share.
pub(super) fn add(pod: &mut Value) {
    let lists = ["containers", "initContainers"].map(|list| pod["spec"][list].as_array());
    let is_marked = |it: &&Value| {
        it["env"].as_array().is_some_and(|env| env.iter().any(|it| it["name"] == MARKER))
    };
    let marked = lists.into_iter().flatten().flatten().filter(is_marked);
    for name in Vec::from_iter(marked.filter_map(|it| Some(it["name"].as_str()?.to_owned()))) {
        // The validator reads only the first of these that the pod has.
        let keys = [format!("{KEY}/container.{name}"), format!("{KEY}/pod"), KEY.into()];
        let keys = &keys[usize::from(name.len() > MAX_NAME_BYTES)..];
        let annotations = &mut pod["metadata"]["annotations"];
        let list = keys.iter().find_map(|key| annotations[key].as_str()).unwrap_or("[]");
        if list.len() <= MAX_LIST_BYTES
            && let Ok(mut plugins) = serde_saphyr::from_str::<Vec<String>>(list)
            && !plugins.iter().any(|plugin| plugin == NRI_PLUGIN)
        {
            plugins.push(NRI_PLUGIN.into());
            annotations[&keys[0]] = json!(plugins).to_string().into();
        }
    }
}

/// Takes out the lists that name only gpuyard. A claim's container needs no NRI plugin.
pub(super) fn remove(pod: &mut Value) {
    let own = json!([NRI_PLUGIN]).to_string();
    if let Some(annotations) =
        pod.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut)
    {
        annotations.retain(|key, list| !key.starts_with(KEY) || *list != own);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_shares_wait_for_gpuyard_and_the_pods_own_plugins_stay() {
        let share = |name: &str| json!({ "name": name, "env": [{ "name": MARKER }] });
        let containers = [share("main"), json!({ "name": "sidecar" }), share(&"x".repeat(54))];
        let mut pod = json!({ "metadata": { "annotations": { KEY: "- topology\n" } }, "spec": { "containers": containers } });
        add(&mut pod);
        let both = r#"["topology","gpuyard"]"#;
        assert_eq!(
            pod["metadata"]["annotations"],
            json!({ KEY: "- topology\n", format!("{KEY}/container.main"): both, format!("{KEY}/pod"): both })
        );
    }
}
