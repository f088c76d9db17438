//! Turns `nvidia.com/mig-PROFILE` into a request for an instance to be made.
//!
//! The kubelet takes NVIDIA's name for a device plugin's, whose devices must exist before the pod does.

use anyhow::{Result, bail};
use serde_json::Value;

use crate::{
    model::resource::{INSTANCE_PREFIX, MIG_PREFIX},
    request::{
        dialect,
        manifest::{containers, quantities},
        namespace::{Constraint, Kind},
    },
};

/// It goes before [`admit`](super::admit). `is_made` tells whether the pod's nodes make the instances of a
/// resource, and have none that exist.
pub fn ask_for_instances(
    pod: &mut Value,
    constraints: &[Constraint],
    is_made: impl Fn(&str) -> bool,
) -> Result<()> {
    let mut asked = Vec::new();
    for container in containers(&mut pod["spec"]) {
        rename(container, |theirs, _| is_made(theirs));
        let names = quantities(container).flat_map(|map| map.keys());
        asked.extend(names.filter(|name| dialect::is_instance(name)).cloned());
    }
    for (own, Constraint { name, kind }) in
        asked.iter().flat_map(|own| constraints.iter().map(move |it| (own, it)))
    {
        let (Kind::Quota(keys), own) = (kind, format!("requests.{own}")) else { continue };
        // A size may come to any profile.
        let is_got_round = |key: &&String| match own.ends_with("mig-memory") {
            true => key.contains("/mig-"),
            false => **key == own.replacen(INSTANCE_PREFIX, MIG_PREFIX, 1),
        };
        if let Some(key) = keys.iter().find(is_got_round).filter(|_| !keys.contains(&own)) {
            bail!(
                "the ResourceQuota {name} has {key}, which does not count this pod's MIG instances; an admin must add {own}"
            );
        }
    }
    Ok(())
}

/// Gives each name that it has replaced, with the new one. `is_due` gets those two.
pub(super) fn rename(
    container: &mut Value,
    is_due: impl Fn(&str, &str) -> bool,
) -> Vec<(String, String)> {
    let mut renamed = Vec::new();
    for map in quantities(container) {
        for theirs in
            Vec::from_iter(map.keys().filter(|name| name.starts_with(MIG_PREFIX)).cloned())
        {
            let own = theirs.replacen(MIG_PREFIX, INSTANCE_PREFIX, 1);
            if dialect::is_instance(&own)
                && is_due(&theirs, &own)
                && let Some(amount) = map.remove(&theirs)
            {
                map.insert(own.clone(), amount);
                renamed.push((theirs, own));
            }
        }
    }
    renamed
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_is_made_is_renamed_and_no_quota_is_got_round() {
        let limits = json!({ "nvidia.com/mig-1g.10gb.me": "1", "nvidia.com/mig-3g.40gb": "1", "nvidia.com/mig-1c.3g.40gb": "1" });
        let pod = json!({ "spec": { "containers": [{ "resources": { "limits": limits } }] } });
        let ask = |keys: &[&str]| {
            let keys = Vec::from_iter(keys.iter().map(|key| key.to_string()));
            let quota = Vec::from_iter(
                Kind::of_quota(keys.iter()).map(|kind| Constraint { name: "q".into(), kind }),
            );
            let mut pod = pod.clone();
            ask_for_instances(&mut pod, &quota, |name| name != "nvidia.com/mig-3g.40gb")
                .map(|()| pod)
        };
        let renamed = json!({ "gpuyard.io/mig-1g.10gb.me": "1", "nvidia.com/mig-3g.40gb": "1", "nvidia.com/mig-1c.3g.40gb": "1" });
        assert_eq!(ask(&[]).unwrap()["spec"]["containers"][0]["resources"]["limits"], renamed);
        let keys = ["requests.nvidia.com/mig-1g.10gb.me", "requests.gpuyard.io/mig-1g.10gb.me"];
        assert!(ask(&keys[..1]).unwrap_err().to_string().ends_with(keys[1]));
        assert!(ask(&keys).is_ok());
        for own in ["gpuyard.io/mig-1g.10gb.me", "gpuyard.io/mig-memory"] {
            let mut pod =
                json!({ "spec": { "containers": [{ "resources": { "limits": { own: "1" } } }] } });
            let quota = Constraint { name: "q".into(), kind: Kind::Quota(vec![keys[0].into()]) };
            assert!(
                ask_for_instances(&mut pod, &[quota], |_| true)
                    .unwrap_err()
                    .to_string()
                    .ends_with(own)
            );
        }
    }
}
