//! containerd's configuration: versions 1 to 4, spread over a main file and its imports.

use anyhow::{Result, ensure};
use toml_edit::Item;

use super::{
    RUNTIME, Setup, check_default_survives, marks,
    toml::{Setting, TomlFile, is_template, quoted},
};

const RUNC_V2: &str = "io.containerd.runc.v2";

#[derive(Clone, Copy)]
pub struct Config<'a> {
    files: &'a [TomlFile],
    main_version: Option<i64>,
}

pub struct Configured {
    pub file: TomlFile,
    pub notes: Vec<String>,
}

impl<'a> Config<'a> {
    /// The main file first, then its imports in the order in which containerd reads them.
    pub fn new(files: &'a [TomlFile]) -> Self {
        Self { files, main_version: files.first().and_then(stated_version) }
    }

    /// A file with no version has version 1; an import with none has the main file's.
    fn version(&self, file: &TomlFile) -> i64 {
        stated_version(file).or(self.main_version).unwrap_or(1)
    }

    /// The path of `keys` in the file's CRI plugin.
    fn at<'k>(&self, file: &TomlFile, keys: &[&'k str]) -> Vec<&'k str> {
        let plugin = match self.version(file) {
            ..=1 => "cri",
            2 => "io.containerd.grpc.v1.cri",
            _ => "io.containerd.cri.v1.runtime",
        };
        [&["plugins", plugin], keys].concat()
    }

    fn get(&self, keys: &[&str]) -> Option<(&'a TomlFile, &'a Item)> {
        self.files.iter().rev().find_map(|file| Some((file, file.get(&self.at(file, keys))?)))
    }

    fn text(&self, keys: &[&str]) -> Option<&'a str> {
        self.get(keys)?.1.as_str()
    }

    fn default_name(&self) -> &'a str {
        self.text(&["containerd", "default_runtime_name"]).unwrap_or("runc")
    }

    /// The default runtime's program, with the file that names it.
    pub fn default_program(&self) -> Option<(&'a TomlFile, &'a str)> {
        let (file, program) =
            self.get(&["containerd", "runtimes", self.default_name(), "options", "BinaryName"])?;
        Some((file, program.as_str().filter(|program| !program.is_empty())?))
    }

    /// The program of the runtime `nvidia` if there is one, and whether that is the default.
    pub fn runtime(&self) -> (Option<String>, bool) {
        let program = self.text(&["containerd", "runtimes", RUNTIME, "options", "BinaryName"]);
        (program.map(Into::into), self.default_name() == RUNTIME)
    }

    pub fn check_after_removal(&self) -> Result<()> {
        check_default_survives(
            Some(self.default_name()),
            self.get(&["containerd", "runtimes", RUNTIME, "runtime_type"]).is_some(),
        )
    }

    /// In containerd 1 an import replaces a plugin's whole table, where 2 merges. So the edit goes
    /// into the last file that has that table, which is right for both.
    pub fn configure(&self, setup: Setup<'_>, imports_replace: bool) -> Result<Configured> {
        let mut file = self.get(&[]).map_or(&self.files[0], |(file, _)| file).clone();
        let version = self.version(&file);
        ensure!(
            file.get(&["version"]).is_none_or(Item::is_integer),
            "{} has a version that is no number; write it without quotes",
            file.path.display()
        );
        ensure!(
            version <= 4,
            "{} has config version {version}, and this release knows 1 to 4",
            file.path.display()
        );
        let says_nothing = ["version", "plugins", "disabled_plugins", "required_plugins"]
            .iter()
            .all(|key| file.get(&[key]).is_none());
        if says_nothing && version == 1 {
            // The one version that every containerd since 1.3 reads.
            file.set(&["version"], "2")?;
        }
        let cri = self.at(&file, &[]);
        let at = |keys: &[&'static str]| [&cri, keys].concat();
        let alone = [file.clone()];
        let effective = if imports_replace { Config { files: &alone, ..*self } } else { *self };

        ensure!(
            !(setup.as_default && effective.has_old_systemd_switch()),
            "{} sets systemd_cgroup, which containerd accepts only with a default runtime of the old v1 type; replace it with the runtime option SystemdCgroup first",
            file.path.display()
        );
        if is_template(&file.path) {
            file.ensure_unconditional(RUNTIME)?;
        }

        // In containerd 1, naming any runtime drops the built-in one.
        let names_none = effective
            .get(&["containerd", "runtimes"])
            .is_none_or(|(_, item)| item.as_table_like().is_some_and(|table| table.is_empty()));
        if names_none && version <= 2 {
            file.set_text(&at(&["containerd", "runtimes", "runc", "runtime_type"]), RUNC_V2)?;
        }
        let ours = at(&["containerd", "runtimes", RUNTIME]);
        file.fill(&ours, &effective.inherited())?;
        let (kind, program) = (
            [&ours[..], &["runtime_type"]].concat(),
            [&ours[..], &["options", "BinaryName"]].concat(),
        );
        if !file.get(&kind).and_then(Item::as_str).is_some_and(calls_a_program) {
            file.set_text(&kind, RUNC_V2)?;
        }
        file.set_text(&program, setup.program)?;

        if setup.as_default {
            file.ensure_unconditional("default_runtime_name")?;
            file.set_text(&at(&["containerd", "default_runtime_name"]), RUNTIME)?;
            // This older way of naming a default would win.
            let older = at(&["containerd", "default_runtime", "runtime_type"]);
            if file.get(&older).is_some() {
                file.set_text(&older, "")?;
            }
        }
        Ok(Configured { notes: effective.notes(), file })
    }

    /// The default runtime's settings, or runc's where the default is a sandbox such as Kata.
    fn inherited(&self) -> Vec<Setting> {
        let kind = |name| self.text(&["containerd", "runtimes", name, "runtime_type"]);
        // containerd 2 merges a table named runc into its built-in one, so that needs no type.
        let fits = |&name: &&'a str| kind(name).map_or(name == "runc", calls_a_program);
        let model = [self.default_name(), "runc"].into_iter().find(fits);
        // Later files first, since what is filled in first stays.
        let files =
            self.files.iter().rev().filter_map(|file| {
                Some((file, self.at(file, &["containerd", "runtimes", model?])))
            });
        let mut settings: Vec<_> = files.flat_map(|(file, keys)| file.settings(&keys)).collect();
        settings.push((vec!["runtime_type".into()], quoted(RUNC_V2)));
        if self.has_old_systemd_switch() {
            settings.push((vec!["options".into(), "SystemdCgroup".into()], "true".into()));
        }
        settings.sort_by_key(|(keys, _)| keys.len());
        settings
    }

    fn has_old_systemd_switch(&self) -> bool {
        self.get(&["systemd_cgroup"]).and_then(|(_, item)| item.as_bool()) == Some(true)
    }

    fn notes(&self) -> Vec<String> {
        let disabled = self
            .files
            .iter()
            .filter_map(|file| file.get(&["disabled_plugins"])?.as_array())
            .flatten();
        let cri_is_off =
            disabled.filter_map(|name| name.as_str()).any(|name| name.ends_with("cri"));
        Vec::from_iter(cri_is_off.then(|| "this config disables containerd's CRI plugin, which alone reads these settings; for Docker use --engine docker".into()))
    }
}

/// The text without our lines, but for those that settings added since have come to rely on.
pub fn undo(file: &TomlFile) -> Result<Option<String>> {
    let Some(text) = marks::undo(file.text()) else { return Ok(None) };
    let mut undone = TomlFile::open(&file.path, Some(&text))?;
    let runc =
        ["plugins", "io.containerd.grpc.v1.cri", "containerd", "runtimes", "runc", "runtime_type"];
    let relied_on =
        [(&runc[..1], &["version"][..], "2".into()), (&runc[..5], &runc, quoted(RUNC_V2))];
    let lost: Vec<_> = relied_on
        .iter()
        .filter(|(user, keys, _)| {
            undone.get(user).is_some() && undone.get(keys).is_none() && file.get(keys).is_some()
        })
        .collect();
    for (_, keys, value) in &lost {
        undone.set(keys, value)?;
    }
    Ok(Some(if lost.is_empty() { text } else { marks::disown(undone.text()) }))
}

fn stated_version(file: &TomlFile) -> Option<i64> {
    file.get(&["version"])?.as_integer()
}

/// Whether a runtime type heeds `BinaryName`. MicroK8s fills in runc's later.
fn calls_a_program(runtime_type: &str) -> bool {
    runtime_type.starts_with("io.containerd.runc.") || runtime_type == "${RUNTIME_TYPE}"
}

#[cfg(test)]
mod tests {
    use super::*;

    const SETUP: Setup<'_> = Setup { program: "/shim", as_default: false };

    fn configure(files: &[(&str, &str)], setup: Setup<'_>) -> Result<TomlFile> {
        let files: Vec<_> = files
            .iter()
            .map(|(path, text)| TomlFile::open(path.as_ref(), Some(text)).unwrap())
            .collect();
        Config::new(&files).configure(setup, false).map(|configured| configured.file)
    }

    fn added(file: &TomlFile) -> String {
        let lines =
            file.text().lines().filter_map(|line| line.strip_suffix(" # gpuyard/1 added this"));
        lines
            .collect::<Vec<_>>()
            .join("\n")
            .replace("plugins.\"io.containerd.", "\"")
            .replace(".containerd.runtimes", "")
    }

    #[test]
    fn an_empty_config_keeps_its_built_in_runtime() {
        let expected = r#"version = 2
["grpc.v1.cri".runc]
runtime_type = "io.containerd.runc.v2"
["grpc.v1.cri".nvidia]
runtime_type = "io.containerd.runc.v2"
["grpc.v1.cri".nvidia.options]
BinaryName = "/shim""#;
        assert_eq!(added(&configure(&[("/c", "# nothing\n")], SETUP).unwrap()), expected);
    }

    #[test]
    fn edits_the_last_import_and_inherits_across_files() {
        let cri = "plugins.'io.containerd.cri.v1.runtime'";
        let main = format!(
            "version = 4\n[{cri}.containerd.runtimes.runc]\nruntime_type = 'io.containerd.runc.v2'\npod_annotations = [\n'a', # why\n]"
        );
        let import = format!("[{cri}.containerd.runtimes.runc.options]\nSystemdCgroup = true\n");
        let file =
            configure(&[("/main", &main), ("/import", &import), ("/other", "[debug]")], SETUP)
                .unwrap();
        let expected = r#"["cri.v1.runtime".nvidia]
runtime_type = 'io.containerd.runc.v2'
pod_annotations = ['a']
["cri.v1.runtime".nvidia.options]
SystemdCgroup = true
BinaryName = "/shim""#;
        assert_eq!((file.path.to_str().unwrap(), &*added(&file)), ("/import", expected));
    }

    #[test]
    fn runc_needs_no_type_to_be_inherited_from() {
        let config = "version = 3\n[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc.options]\nSystemdCgroup = true";
        assert!(
            added(&configure(&[("/c", config)], SETUP).unwrap()).contains("SystemdCgroup = true")
        );
    }

    #[test]
    fn the_undo_keeps_what_later_settings_rely_on() {
        let later = "[plugins.'io.containerd.grpc.v1.cri'.containerd.runtimes.runc.options]\nSystemdCgroup = true\n";
        let edited = configure(&[("/c", "")], SETUP).unwrap().text().to_owned() + later;
        let undone = undo(&TomlFile::open("/c".as_ref(), Some(&edited)).unwrap()).unwrap().unwrap();
        assert!(
            undone.starts_with("version = 2\n")
                && undone.contains(later)
                && undone.contains(RUNC_V2),
            "{undone}"
        );
        assert!(!undone.contains("gpuyard") && !undone.contains(RUNTIME), "{undone}");
    }

    #[test]
    fn a_template_passes_on_what_it_computes() {
        let template = "[plugins.cri.containerd]\n{{- if .Default }}\ndefault_runtime_name = \"{{ .Default }}\"\n{{end}}\n\
                        [plugins.cri.containerd.runtimes.runc]\nruntime_type = 'io.containerd.runc.v2'\noptions.SystemdCgroup = {{ .Systemd }}\n";
        assert!(
            added(&configure(&[("/c.tmpl", template)], SETUP).unwrap())
                .contains("SystemdCgroup = {{ .Systemd }}")
        );
        let error =
            configure(&[("/c.tmpl", template)], Setup { as_default: true, ..SETUP }).unwrap_err();
        assert!(error.to_string().contains("within a template's condition"), "{error}");
    }

    #[test]
    fn refuses_what_would_stop_the_cri_plugin() {
        let old = [("/c", "[plugins.cri]\nsystemd_cgroup = true")];
        assert!(added(&configure(&old, SETUP).unwrap()).contains("SystemdCgroup = true"));
        let error = configure(&old, Setup { as_default: true, ..SETUP }).unwrap_err();
        assert!(error.to_string().contains("sets systemd_cgroup"), "{error}");
        let by_hand = [TomlFile::open(
            "/c".as_ref(),
            Some("plugins.cri.containerd.default_runtime_name = 'nvidia'"),
        )
        .unwrap()];
        let error = Config::new(&by_hand).check_after_removal().unwrap_err();
        assert!(error.to_string().contains("default runtime by hand"), "{error}");
    }
}
