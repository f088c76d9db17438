//! CRI-O's configuration: a main file and drop-ins, of which a later one replaces a runtime whole.

use anyhow::Result;
use toml_edit::Item;

use super::{
    RUNTIME, Setup, check_default_survives,
    toml::{TomlFile, last},
};

const DEFAULT: [&str; 3] = ["crio", "runtime", "default_runtime"];

fn runtime<'a>(name: &'a str, keys: &[&'a str]) -> Vec<&'a str> {
    [&["crio", "runtime", "runtimes", name], keys].concat()
}

/// The default runtime's program, with the file that names it.
pub fn default_program(files: &[TomlFile]) -> Option<(&TomlFile, &str)> {
    last(files, &runtime(last(files, &DEFAULT)?.1, &["runtime_path"]))
}

/// The program of the runtime `nvidia` if there is one, and whether that is the default.
pub fn runtime_of(files: &[TomlFile]) -> (Option<String>, bool) {
    let text = |keys: &[&str]| last(files, keys).map(|(_, text)| text);
    (text(&runtime(RUNTIME, &["runtime_path"])).map(Into::into), text(&DEFAULT) == Some(RUNTIME))
}

pub fn check_after_removal(files: &[TomlFile]) -> Result<()> {
    let has_runtime = last(files, &runtime(RUNTIME, &["runtime_path"])).is_some();
    check_default_survives(last(files, &DEFAULT).map(|(_, name)| name), has_runtime)
}

/// `files` are in CRI-O's order. Edits `files[own]`, unless a later one would overrule it.
pub fn configure(files: &[TomlFile], own: usize, setup: Setup<'_>) -> Result<TomlFile> {
    let ours = runtime(RUNTIME, &[]);
    let overrules = |file: &&TomlFile| {
        file.get(&ours).is_some() || (setup.as_default && file.get(&DEFAULT).is_some())
    };
    let mut file = files[own..].iter().rfind(overrules).unwrap_or(&files[own]).clone();

    let default = last(files, &DEFAULT).map(|(_, name)| name);
    let model = [RUNTIME].into_iter().chain(default).chain(["crun", "runc"]).find_map(|name| {
        let model = files.iter().rfind(|file| file.get(&runtime(name, &[])).is_some())?;
        let kind = model.get(&runtime(name, &["runtime_type"])).and_then(Item::as_str);
        matches!(kind, None | Some("" | "oci")).then(|| model.settings(&runtime(name, &[])))
    });
    // The other two would each override our path.
    let mut settings = model.unwrap_or_default();
    settings.retain(|(keys, _)| {
        !["runtime_path", "platform_runtime_paths", "inherit_default_runtime"].contains(&&*keys[0])
    });

    if setup.as_default {
        file.set_text(&DEFAULT, RUNTIME)?;
    }
    file.set_text(&runtime(RUNTIME, &["runtime_path"]), setup.program)?;
    file.fill(&ours, &settings)?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn configure_beside(earlier: &str, later: &str) -> TomlFile {
        let files = [("/10", Some(earlier)), ("/50", None), ("/90", Some(later))];
        let files = files.map(|(path, text)| TomlFile::open(path.as_ref(), text).unwrap());
        configure(&files, 1, Setup { program: "/shim", as_default: true }).unwrap()
    }

    #[test]
    fn a_drop_in_inherits_from_the_default_runtime() {
        let packaged = "[crio.runtime]\ndefault_runtime = 'x'\nruntimes.x = { runtime_path = '/x', monitor_path = '/conmon' }";
        let expected = "# gpuyard/1 made this file\n\n[crio.runtime]\ndefault_runtime = \"nvidia\"\n\n\
                        [crio.runtime.runtimes.nvidia]\nruntime_path = \"/shim\"\nmonitor_path = '/conmon'\n";
        assert_eq!(
            configure_beside(packaged, "").text().replace(" # gpuyard/1 added this", ""),
            expected
        );
    }

    #[test]
    fn a_later_file_that_would_win_is_edited_instead() {
        let file = configure_beside("", "[crio.runtime.runtimes.nvidia]\nruntime_path = '/theirs'");
        assert_eq!(
            (file.path.to_str(), default_program(std::slice::from_ref(&file)).unwrap().1),
            (Some("/90"), "/shim")
        );
    }
}
