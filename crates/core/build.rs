//! Turns `causes/*.toml` into constants, so that a mistyped id is a compile error.

use std::{env, error::Error, fmt::Write, fs, path::Path};

use toml_edit::{DocumentMut, Item};

const ERRORS: &str = "causes/errors.toml";
const KEYS: [&str; 9] = [
    "severity", "meaning", "check", "fix", "commands", "decides", "suggests", "supports", "example",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=causes");
    let mut files = fs::read_dir("causes")?
        .map(|entry| Ok(entry?.path()))
        .collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|path| path.extension().is_some_and(|extension| extension == "toml"));
    files.retain(|path| path != ERRORS);
    files.sort();
    let (mut code, mut names) = (errors(&fs::read_to_string(ERRORS)?.parse()?), Vec::new());
    for path in files {
        let document: DocumentMut =
            fs::read_to_string(&path)?.parse().map_err(|error| format!("{path:?}: {error}"))?;
        let title =
            document.get("title").and_then(Item::as_str).ok_or(format!("{path:?} has no title"))?;
        for (id, entry) in document.iter().filter(|(key, _)| *key != "title") {
            let name = constant(id);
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

fn constant(id: &str) -> String {
    id.to_uppercase().replace('-', "_")
}

fn pairs(table: Option<&Item>) -> impl Iterator<Item = (&str, &Item)> {
    table.and_then(Item::as_table_like).into_iter().flat_map(|table| table.iter())
}

fn texts(list: Option<&Item>) -> Vec<&str> {
    let all = list.and_then(Item::as_array).into_iter().flatten();
    all.filter_map(|value| value.as_str()).collect()
}

/// Each shared error becomes the list of its texts, and of its number in each form.
fn errors(document: &DocumentMut) -> String {
    let one = |(id, entry): (&str, &Item)| {
        let mut forms = Vec::from_iter(texts(entry.get("texts")).into_iter().map(String::from));
        for (library, templates) in pairs(document.get("numbers")) {
            if let Some(code) = entry.get(library).and_then(Item::as_integer) {
                let templates = texts(Some(templates));
                forms.extend(templates.iter().map(|it| it.replace('N', &code.to_string())));
            }
        }
        format!("const ERROR_{}: &[&str] = &{forms:?};\n", constant(id))
    };
    document.iter().filter(|(id, _)| *id != "numbers").map(one).collect()
}

fn fields(entry: &Item) -> Result<String, String> {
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
        signs.extend(texts(list).iter().map(|sign| match sign.strip_prefix('@') {
            Some(error) => format!("(Weight::{weight}, ERROR_{}), ", constant(error)),
            None => format!("(Weight::{weight}, &[{sign:?}]), "),
        }));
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
