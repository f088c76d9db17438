//! `gpuyard runtime configure` and `remove`.

use std::{fs, path::Path, process::Command};

use gpuyard_core::engine::{containerd, crio, docker, toml::TomlFile};
use gpuyard_host::engine::{self, Engine, Goal};
use gpuyard_sim::install::Layout;
use testbed::{run::Run, tools};

use crate::{BUILT, Sim, real_data};

const SHIM: &str = "/usr/local/bin/gpuyard-runtime";
const CONTAINERD: &str = "/etc/containerd/config.toml";

fn machine(files: &[(&str, &str)]) -> Sim {
    let sim = Sim::new("none", Layout::Ubuntu);
    files.iter().for_each(|(path, text)| sim.root().write(path, text).unwrap());
    sim
}

/// Its output, or its complaint.
fn runtime(sim: &Sim, words: &str) -> Result<String, String> {
    let output = sim.gpuyard(&format!("runtime {words}"));
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

#[test]
fn a_dry_run_prints_the_diff_and_changes_nothing() {
    let sim = machine(&[("/etc/docker/daemon.json", "{\n  \"mtu\": 1400\n}\n")]);
    let diff = runtime(&sim, "configure --engine docker --dry-run").unwrap();
    assert!(diff.contains(&format!("+++ /etc/docker/daemon.json\n@@ -1,3 +1,8 @@\n {{\n-  \"mtu\": 1400\n+  \"mtu\": 1400,\n+  \"runtimes\": {{\n+    \"nvidia\": {{\n+      \"path\": \"{SHIM}\"\n")), "{diff}");
    assert_eq!((sim.root().list("/etc/docker").len(), sim.root().exists("/usr")), (1, false));
}

#[test]
fn a_missing_file_is_made_and_taken_away_again() {
    for (engine, folder) in [
        ("containerd", "/etc/containerd"),
        ("docker", "/etc/docker"),
        ("cri-o", "/etc/crio/crio.conf.d"),
    ] {
        let sim = machine(&[]);
        runtime(&sim, &format!("configure --engine {engine} --set-as-default")).unwrap();
        assert!(sim.root().exists(SHIM) && !sim.root().list(folder).is_empty());
        assert_eq!(
            runtime(&sim, &format!("configure --engine {engine}")).unwrap(),
            "Nothing to change.\n"
        );
        runtime(&sim, &format!("remove --engine {engine}")).unwrap();
        assert_eq!(
            (sim.root().list(folder), sim.root().list("/usr/local/bin")),
            (vec![], vec!["gpuyard-runtime".into()])
        );
    }
}

#[test]
fn a_file_that_does_not_parse_is_left_alone() {
    let sim = machine(&[
        (CONTAINERD, "version = 2\nimports = ['more/*']\n"),
        ("/etc/containerd/more/a", "\n\n[plugins\n"),
    ]);
    let error = runtime(&sim, "configure --engine containerd").unwrap_err();
    assert!(error.contains("/etc/containerd/more/a, line 3: "), "{error}");
    assert!(!sim.root().read(CONTAINERD).unwrap().contains("gpuyard") && !sim.root().exists(SHIM));
}

#[test]
fn k3s_and_rke2_find_the_shim_by_nvidias_name() {
    for product in ["k3s", "rke2"] {
        let folder = format!("/var/lib/rancher/{product}/agent/etc/containerd");
        let sim = machine(&[(&format!("{folder}/config.toml"), "version = 3")]);
        let (root, drop_in) =
            (sim.root(), format!("/etc/rancher/{product}/config.yaml.d/99-gpuyard.yaml"));
        runtime(&sim, "configure --engine containerd --set-as-default").unwrap();
        assert_eq!(root.resolve("/usr/local/bin/nvidia-container-runtime"), Path::new(SHIM));
        assert_eq!(
            (root.read(&drop_in).unwrap(), root.list(&folder).len()),
            ("default-runtime: nvidia\n".into(), 1)
        );
        runtime(&sim, "remove --engine containerd").unwrap();
        assert!(!root.exists(&drop_in) && !root.exists("/usr/local/bin/nvidia-container-runtime"));
    }
}

/// Runs the binary on this machine, with that containerd installed, on files in a temporary folder.
fn dry_run_beside(containerd: &Path, config: &Path) -> String {
    let mut gpuyard = Command::new(&BUILT.gpuyard);
    gpuyard
        .words("runtime configure --engine containerd --dry-run --config")
        .arg(config)
        .env("PATH", containerd.with_file_name(""))
        .read()
        .unwrap()
}

#[test]
fn what_is_inherited_across_imports_depends_on_the_containerd() {
    let cri = "plugins.'io.containerd.grpc.v1.cri'";
    let main = format!(
        "version = 2\nimports = ['import.toml']\n[{cri}.containerd.runtimes.runc]\nruntime_type = 'io.containerd.runc.v2'\noptions.SystemdCgroup = true"
    );
    let sim = machine(&[
        ("/main.toml", &main),
        ("/import.toml", &format!("version = 2\n[{cri}]\nsandbox_image = 'pause'\n")),
    ]);
    for tool in [tools::CONTAINERD_1_6, tools::CONTAINERD_1_7, tools::CONTAINERD_2] {
        let (program, config) = (tool.program("containerd").unwrap(), sim.dir().join("main.toml"));
        let in_effect = Command::new(&program)
            .arg("--config")
            .arg(&config)
            .words("config dump")
            .read()
            .unwrap()
            .contains("SystemdCgroup = true");
        let diff = dry_run_beside(&program, &config);
        assert_eq!(
            (diff.contains("import.toml\n@@"), diff.contains("SystemdCgroup = true")),
            (true, in_effect),
            "{}: {diff}",
            tool.name
        );
    }
}

#[test]
#[cfg_attr(not(has_data), ignore = "needs the captures of GPUYARD_DATA")]
fn real_configs_are_configured_and_restored_to_the_byte() {
    for path in real_data("runtime-configs") {
        let (name, clean) =
            (path.file_name().unwrap().to_str().unwrap(), fs::read_to_string(&path).unwrap());
        let crlf = clean.replace('\n', "\r\n");
        for (original, as_default) in
            [(&clean, false), (&clean, true), (&crlf, true), (&format!("\u{feff}{crlf}"), true)]
        {
            round_trip(name, original, as_default);
        }
    }
}

fn round_trip(name: &str, original: &str, as_default: bool) {
    let engine = match name.split('-').next() {
        Some("daemon") => Engine::Docker,
        Some("crio") => Engine::Crio,
        _ => Engine::Containerd,
    };
    let path = Path::new("/configs").join(name);
    let sim = machine(&[(path.to_str().unwrap(), original)]);
    let root = sim.root();
    let plan = |goal| engine::plan(&root, engine, Some(&path), goal).unwrap();
    plan(Goal::Configure { as_default }).apply(&root, false).unwrap();
    assert!(plan(Goal::Configure { as_default }).is_empty(), "{name}");

    let text = root.read(&path).unwrap();
    assert_eq!(
        text.matches('\r').count(),
        if original.contains('\r') { text.matches('\n').count() } else { 0 },
        "{name}"
    );
    if as_default {
        let toml = || [TomlFile::open(&path, Some(&text)).unwrap()];
        let default = match engine {
            Engine::Docker => {
                docker::default_program(&docker::parse(Some(&text)).unwrap()).map(String::from)
            }
            Engine::Crio => crio::default_program(&toml()).map(|(_, program)| program.into()),
            _ => containerd::Config::new(&toml())
                .default_program()
                .map(|(_, program)| program.into()),
        };
        assert_eq!(default.as_deref(), Some(SHIM), "{name}");
    }
    if engine == Engine::Containerd {
        containerd_loads(name, &text, original.contains("SystemdCgroup = true"));
    }

    plan(Goal::Remove).apply(&root, false).unwrap();
    assert_eq!(
        (root.read(&path).unwrap(), root.list("/configs")),
        (original.into(), vec![name.into()])
    );
}

fn containerd_loads(name: &str, text: &str, wants_systemd: bool) {
    let dir = tempfile::tempdir().unwrap();
    let config = dir.path().join("config.toml");
    fs::write(
        &config,
        if name.ends_with(".tmpl") { render(dir.path(), text) } else { text.into() },
    )
    .unwrap();
    let is_version = |number: u8| text.contains(&format!("version = {number}"));
    for (tool, reads_it) in [
        (tools::CONTAINERD_1_6, !is_version(3)),
        (tools::CONTAINERD_2, is_version(2) || is_version(3)),
    ] {
        if reads_it {
            let dump = Command::new(tool.program("containerd").unwrap())
                .arg("--config")
                .arg(&config)
                .words("config dump")
                .read()
                .unwrap();
            let options = dump
                .split_once(".runtimes.nvidia.options]")
                .unwrap()
                .1
                .split("[plugins")
                .next()
                .unwrap();
            assert_eq!(
                (options.contains(SHIM), options.contains("SystemdCgroup = true")),
                (true, wants_systemd),
                "{name}, {}",
                tool.name
            );
        }
    }
}

/// Through Go's own template engine, which Helm has.
fn render(dir: &Path, template: &str) -> String {
    let values = r#"{"NodeConfig": {"Containerd": {"Opt": "/opt"}, "AgentConfig": {"PauseImage": "pause", "CNIBinDir": "/bin", "CNIConfDir": "/etc"}}}"#;
    let manifest = r#"{"kind": "Text", "text": {{ tpl (.Files.Get "config") .Values | toJson }} }"#;
    fs::create_dir(dir.join("templates")).unwrap();
    for (name, text) in [
        ("Chart.yaml", "{apiVersion: v2, name: c, version: 0.0.1}"),
        ("values.yaml", values),
        ("config", template),
        ("templates/t.yaml", manifest),
    ] {
        fs::write(dir.join(name), text).unwrap();
    }
    let output =
        Command::new(tools::HELM.program("helm").unwrap()).arg("template").arg(dir).read().unwrap();
    serde_json::from_str::<serde_json::Value>(output.lines().last().unwrap()).unwrap()["text"]
        .as_str()
        .unwrap()
        .into()
}

#[test]
fn a_config_that_would_be_lost_or_is_too_large_is_refused() {
    let (k0s, large) = ("/etc/k0s/containerd.toml", "a = 1\n".repeat(200_000));
    for (file, complaint) in [
        ((k0s, "# k0s_managed=true\nversion = 2\n"), "k0s writes /etc/k0s/containerd.toml anew"),
        (("/etc/os-release", "ID=talos\nVERSION_ID=v1.12.0\n"), "Talos's files are read-only"),
        (("/etc/os-release", "ID=bottlerocket\n"), "Bottlerocket's files are read-only"),
        ((CONTAINERD, &large), "larger than 1 MiB"),
    ] {
        let sim = machine(&[file]);
        let error = runtime(&sim, "configure --engine containerd").unwrap_err();
        assert!(error.contains(complaint) && !sim.root().exists(SHIM), "{error}");
    }
}

#[test]
fn the_file_is_edited_that_the_distribution_keeps() {
    let microk8s = "/var/snap/microk8s/current/args";
    for (kept, option) in [
        ("/etc/k0s/containerd.toml".into(), String::new()),
        (
            format!("{microk8s}/containerd-template.toml"),
            format!(" --config {microk8s}/containerd.toml"),
        ),
    ] {
        let sim = machine(&[(&kept, "version = 2\n")]);
        runtime(&sim, &format!("configure --engine containerd{option}")).unwrap();
        assert!(sim.root().read(&kept).unwrap().contains(SHIM), "{kept}");
    }
}
