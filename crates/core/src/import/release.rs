//! Helm values inside Flux's HelmRelease, Argo CD's Application and k3s's HelmChart.

use anyhow::Result;
use serde_json::{Value, json};

use super::{
    Import,
    chart::{self, Chart},
    documents, is_blank, text, yaml,
};

const NAMES: [&str; 5] = ["/chart/spec/chart", "/chart", "/chartRef/name", "/path", "/repoURL"];
/// A later one overrides an earlier one.
const VALUES: [&str; 4] = ["/values", "/valuesContent", "/helm/values", "/helm/valuesObject"];
const ELSEWHERE: [&str; 5] = [
    "/valuesFrom",
    "/valuesSecrets",
    "/chart/spec/valuesFiles",
    "/helm/valueFiles",
    "/helm/fileParameters",
];

pub(super) fn read(import: &mut Import, file: &str, object: &Value) -> Result<()> {
    let spec = &object["spec"];
    let title = format!("the {} {}", text(&object["kind"]), text(&object["metadata"]["name"]));
    let only = std::slice::from_ref(spec.get("source").unwrap_or(spec));
    let mut has_any = false;
    for source in spec["sources"].as_array().map_or(only, |all| all) {
        let chart = NAMES.iter().find_map(|path| Chart::named(source.pointer(path)?.as_str()?));
        let values = values(source)?;
        // Any chart may have a key such as nodeSelector or scheduler.
        let named = NAMES[..2].iter().find_map(|path| source.pointer(path)?.as_str());
        let is_gpus = chart::may_be_named(named.unwrap_or(&title));
        if chart.is_none() && !(is_gpus && chart::is_values(&values)) {
            continue;
        }
        for path in ELSEWHERE.iter().filter(|it| source.pointer(it).is_some_and(|it| !is_blank(it)))
        {
            import.leave_out(
                format!("{title}: {}", path[1..].replace('/', ".")),
                "those values lie elsewhere; import their file along with this one, if you have not",
            );
        }
        let is_in_git = source.get("path").is_some() || named.is_some_and(|it| it.starts_with('.'));
        if is_in_git && is_blank(&values) {
            import
                .leave_out(title.clone(), "its values lie in Git; import that chart's values.yaml");
            has_any = true;
            continue;
        }
        let known = import.pending.charts.len();
        chart::add(import, file, chart, values)?;
        import.pending.charts[known..].iter_mut().for_each(|it| it.is_inline = true);
        has_any = true;
    }
    if !has_any {
        import.leave_out(title, "it installs none of NVIDIA's or HAMi's charts");
    }
    Ok(())
}

fn values(source: &Value) -> Result<Value> {
    let mut values = json!({});
    for found in VALUES.iter().filter_map(|path| source.pointer(path)).filter(|it| !is_blank(it)) {
        match found.as_str() {
            Some(text) => yaml::merge(&mut values, documents(text)?.remove(0)),
            None => yaml::merge(&mut values, found.clone()),
        }
    }
    let parameters = source["helm"]["parameters"].as_array().into_iter().flatten();
    let parameters = parameters.map(|it| (text(&it["name"]), &it["value"]));
    let set = source["set"].as_object().into_iter().flatten().map(|(key, it)| (key.clone(), it));
    for (path, value) in parameters.chain(set) {
        // As with `helm --set`, a backslash keeps a dot in its key.
        let path = path.replace("\\.", "\0");
        let keys = path.split('.').map(|key| key.replace('\0', "."));
        *yaml::entry(&mut values, keys) = text(value).parse().map_or(value.clone(), Value::Bool);
    }
    Ok(values)
}
