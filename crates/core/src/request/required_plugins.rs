//! The pod annotation by which NRI's default validator refuses a container while a plugin is away.
//!
//! containerd 2.2 and CRI-O 1.34 have that validator, but it is off unless the admin turns it on.

use serde_json::{Value, json};

use super::NRI_PLUGIN;

const KEY: &str = "required-plugins.noderesource.dev";

/// Adds gpuyard to the pod's lists. The validator reads only the most specific one, so each gets it.
pub(super) fn add(pod: &mut Value) {
    let annotations = &mut pod["metadata"]["annotations"];
    if annotations[KEY].is_null() {
        annotations[KEY] = "[]".into();
    }
    let lists = annotations.as_object_mut().into_iter().flatten();
    for (_, list) in lists.filter(|(key, _)| key.split('/').next() == Some(KEY)) {
        if let Some(mut names) =
            list.as_str().and_then(|text| serde_saphyr::from_str::<Vec<String>>(text).ok())
            && !names.iter().any(|name| name == NRI_PLUGIN)
        {
            names.push(NRI_PLUGIN.into());
            *list = json!(names).to_string().into();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pods_own_lists_keep_their_plugins() {
        let own = format!("{KEY}/container.main");
        let mut pod =
            json!({ "metadata": { "annotations": { &own: "- topology\n", "other": "[]" } } });
        add(&mut pod);
        assert_eq!(
            pod["metadata"]["annotations"],
            json!({ own: r#"["topology","gpuyard"]"#, "other": "[]", KEY: r#"["gpuyard"]"# })
        );
    }
}
