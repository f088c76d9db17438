//! The parts of a pod's JSON that the webhook rewrites.

use serde_json::Value;

pub(super) const LISTS: [&str; 2] = ["containers", "initContainers"];

pub(super) fn containers(spec: &mut Value) -> impl Iterator<Item = &mut Value> {
    let fields = spec.as_object_mut().into_iter().flatten();
    let lists = fields.filter(|(key, _)| LISTS.contains(&key.as_str()));
    lists.filter_map(|(_, list)| list.as_array_mut()).flatten().filter(|it| it.is_object())
}

pub(super) fn quantities(
    container: &mut Value,
) -> impl Iterator<Item = &mut serde_json::Map<String, Value>> {
    container["resources"]
        .as_object_mut()
        .into_iter()
        .flat_map(|resources| resources.values_mut())
        .filter_map(Value::as_object_mut)
}
