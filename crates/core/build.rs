//! Turns `causes/*.toml` into constants, so that a mistyped id is a compile error.

use std::{env, error::Error, fmt::Write, fs, path::Path};

use toml_edit::{DocumentMut, Item};

const KEYS: [&str; 9] = [
    "severity", "meaning", "check", "fix", "commands", "decides", "suggests", "supports", "example",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=causes");
    let mut files = fs::read_dir("causes")?
        .map(|entry| Ok(entry?.path()))
        .collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|path| path.extension().is_some_and(|extension| extension == "toml"));
    files.sort();
    let (mut code, mut names) = (String::new(), Vec::new());
    for path in files {
        let document: DocumentMut =
            fs::read_to_string(&path)?.parse().map_err(|error| format!("{path:?}: {error}"))?;
        let title =
            document.get("title").and_then(Item::as_str).ok_or(format!("{path:?} has no title"))?;
        for (id, entry) in document.iter().filter(|(key, _)| *key != "title") {
            let name = id.to_uppercase().replace('-', "_");
            let fields = fields(entry).map_err(|error| format!("{path:?}: {id} {error}"))?;
            writeln!(
                code,
                "pub const {name}: Cause = Cause {{ id: {id:?}, area: {title:?}, {fields} }};"
            )?;
            names.push(name);
        }
    }
    writeln!(code, "/// From the driver upwards, so that a cause comes before its consequences.")?;
    writeln!(code, "pub static ALL: &[Cause] = &[{}];", names.join(", "))?;
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("causes.rs"), code)?)
}

fn fields(entry: &Item) -> Result<String, String> {
    fn pairs(table: Option<&Item>) -> impl Iterator<Item = (&str, &Item)> {
        table.and_then(Item::as_table_like).into_iter().flat_map(|table| table.iter())
    }
    fn texts(list: Option<&Item>) -> Vec<&str> {
        list.and_then(Item::as_array)
            .into_iter()
            .flatten()
            .filter_map(|value| value.as_str())
            .collect()
    }
    if let Some((key, _)) = pairs(Some(entry)).find(|(key, _)| !KEYS.contains(key)) {
        return Err(format!("has the unknown key {key}"));
    }
    let text = |key: &str| entry.get(key).and_then(Item::as_str).ok_or(format!("lacks {key}"));
    let mut signs = String::new();
    let ranked =
        pairs(entry.get("suggests")).map(|(rank, list)| (format!("Suggests({rank})"), Some(list)));
    for (weight, list) in
        [("Decides".into(), entry.get("decides")), ("Supports".into(), entry.get("supports"))]
            .into_iter()
            .chain(ranked)
    {
        signs.extend(texts(list).iter().map(|sign| format!("(Weight::{weight}, {sign:?}), ")));
    }
    let commands = Vec::from_iter(
        pairs(entry.get("commands")).filter_map(|(family, line)| Some((family, line.as_str()?))),
    );
    let severity = text("severity").unwrap_or("error");
    let severity = severity[..1].to_uppercase() + &severity[1..];
    let [meaning, check, fix, example] =
        [text("meaning")?, text("check")?, text("fix")?, text("example").unwrap_or("")];
    Ok(format!(
        "severity: Severity::{severity}, meaning: {meaning:?}, check: {check:?}, fix: {fix:?}, commands: &{commands:?}, signs: &[{signs}], example: {example:?}"
    ))
}
