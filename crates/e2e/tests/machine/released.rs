//! What the last release promised still holds, and what it stored still opens.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use e2e::interface::{Facts, is_recording, only_adds, record, released, shape};
use gpuyard_host::{Root, ledger::LedgerFile, limits::Limits};
use gpuyard_sim::{health::inject, install::Layout};
use serde_json::Value;
use testbed::{release, run::Run, workspace};

use crate::{BUILT, Sim};

/// The binary, and the source that it is built from.
fn subject() -> (PathBuf, PathBuf) {
    match is_recording().then(|| release::build().unwrap()) {
        Some(release) => (release.gpuyard, release.source),
        None => (BUILT.gpuyard.clone(), workspace().into()),
    }
}

/// What it prints, also when it has found a problem.
fn gpuyard(words: &str) -> String {
    String::from_utf8(Command::new(subject().0).words(words).output().unwrap().stdout).unwrap()
}

fn yaml(path: &str) -> Value {
    serde_saphyr::from_str(&fs::read_to_string(subject().1.join(path)).unwrap()).unwrap()
}

/// Its subcommands, flags and arguments, with their defaults and choices.
fn usage(command: &str) -> Facts {
    let (help, mut facts, mut section) = (gpuyard(&format!("{command} -h")), Facts::new(), "");
    for line in help.lines() {
        let name = line.trim().split("  ").next().unwrap();
        match (line.strip_suffix(':'), section) {
            (Some(title), _) => section = title,
            _ if name.is_empty() || name == "help" => {}
            (_, "Commands") => facts.extend(usage(&format!("{command} {name}"))),
            (_, "Options" | "Arguments" | "Cluster options") => {
                let notes = line.split('[').skip(1).filter_map(|rest| rest.split_once(']'));
                let notes = notes.filter_map(|(note, _)| note.split_once(": "));
                for (kind, values) in notes {
                    let values = values.split(", ").map(|value| value.split('=').next().unwrap());
                    facts.extend(
                        values.map(|value| format!("gpuyard{command} {name} {kind} {value}")),
                    );
                }
                facts.insert(format!("gpuyard{command} {name}"));
            }
            _ => {}
        }
    }
    facts
}

/// Each keyword of a schema but its prose. A list of choices may grow; one of required fields may not.
fn schema(path: &str, value: &Value) -> Facts {
    match value {
        Value::Object(fields) => {
            let fields = fields.iter().filter(|(key, _)| *key != "description");
            fields.flat_map(|(key, it)| schema(&format!("{path}.{key}"), it)).collect()
        }
        Value::Array(items) if !path.ends_with(".required") => {
            items.iter().flat_map(|item| schema(path, item)).collect()
        }
        _ => [format!("{} {value}", path.replace(".properties", ""))].into(),
    }
}

#[test]
fn commands_and_flags_are_only_added() -> Result<()> {
    only_adds("flags", &usage(""))
}

#[test]
fn crd_fields_and_chart_values_are_only_added() -> Result<()> {
    for crd in ["gpunodes", "gpupolicies"] {
        let spec = &yaml(&format!("charts/gpuyard/crds/{crd}.yaml"))["spec"];
        let mut version = spec["versions"][0].clone();
        let mut facts = schema("", &version["schema"]["openAPIV3Schema"].take());
        facts
            .extend(schema("version", &version).into_iter().chain(schema("names", &spec["names"])));
        only_adds(crd, &facts)?;
    }
    only_adds("values", &shape("", &yaml("charts/gpuyard/values.yaml")))
}

#[test]
fn cause_ids_are_only_added() -> Result<()> {
    let mut ids = Facts::new();
    for file in fs::read_dir(subject().1.join("crates/core/causes"))? {
        let text = fs::read_to_string(file?.path())?;
        let tables = text.lines().filter_map(|line| line.strip_prefix('[')?.strip_suffix(']'));
        ids.extend(tables.filter(|name| !name.contains('.')).map(String::from));
    }
    only_adds("causes", &ids)
}

#[test]
fn json_fields_are_only_added() -> Result<()> {
    let cards = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/mig.xml");
    let sim = Sim::new(cards, Layout::Ubuntu);
    let files = [
        ("log", "NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus."),
        ("nodes", "sn,cpu_milli,memory_mib,gpu,model\nn,8000,8192,1,T4"),
        ("pods", "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\np,1,1,1,500,"),
    ];
    files.iter().try_for_each(|(name, text)| fs::write(sim.dir().join(name), text))?;
    let (dir, mut facts) = (sim.dir().display(), Facts::new());
    let mut note = |command: &str, arguments: &str| {
        let text = gpuyard(&format!("{command} {arguments} -o json"));
        facts.extend(shape(&format!("{command} "), &serde_json::from_str(&text).expect(command)));
    };
    note("explain", &format!("{dir}/log"));
    note("replay", &format!("--nodes {dir}/nodes --pods {dir}/pods"));
    note("gpus", &format!("--root {dir}"));
    inject(sim.dir(), "1", "broken")?;
    note("selftest", &format!("--root {dir}"));
    inject(sim.dir(), "1", "unreadable")?;
    note("gpus", &format!("--root {dir}"));
    note("doctor", &format!("--root {dir}"));
    only_adds("json", &facts)
}

#[test]
fn an_engines_edited_config_is_restored() -> Result<()> {
    let containerd = "version = 2\n[plugins.\"io.containerd.grpc.v1.cri\".containerd]\n  default_runtime_name = \"runc\"\n";
    let crio = "[crio.runtime]\ndefault_runtime = \"crun\"\n";
    for (engine, folder, name, original) in [
        ("containerd", "/etc/containerd", "config.toml", containerd),
        ("docker", "/etc/docker", "daemon.json", "{\n  \"default-runtime\": \"runc\"\n}\n"),
        ("cri-o", "/etc/crio/crio.conf.d", "10-own.conf", crio),
    ] {
        let (sim, fixture) = (Sim::new("none", Layout::Ubuntu), format!("engines/{engine}"));
        let (root, folder) = (sim.root(), Path::new(folder));
        let run = |verb| {
            gpuyard(&format!("runtime {verb} --engine {engine} --root {}", sim.dir().display()))
        };
        if is_recording() {
            root.write(folder.join(name), original)?;
            run("configure --set-as-default");
            for name in root.list(folder) {
                record(&format!("{fixture}/{name}"), root.read(folder.join(&name))?)?;
            }
        }
        for file in fs::read_dir(released(&fixture))? {
            let file = file?;
            root.write(folder.join(file.file_name()), &fs::read_to_string(file.path())?)?;
        }
        let texts =
            || Vec::from_iter(root.glob(folder.join("*")).iter().flat_map(|path| root.read(path)));
        assert!(texts().concat().contains("gpuyard-runtime"), "{engine}");
        run("remove");
        assert_eq!(texts(), [original], "{engine}");
    }
    Ok(())
}

#[test]
fn the_ledger_is_written_back_as_it_was_read() -> Result<()> {
    let (folder, root) = (tempfile::tempdir()?, Root::this_machine());
    let path = folder.path().join("ledger.json");
    fs::copy(released("ledger.json"), &path)?;
    let file = LedgerFile::new(&root, folder.path());
    file.save(&file.load()?)?;
    let json = |path| serde_json::from_str::<Value>(&fs::read_to_string(path).unwrap()).unwrap();
    assert_eq!(json(path), json(released("ledger.json")));
    Ok(())
}

#[test]
fn a_shares_files_are_read() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for name in ["budget", "usage"] {
        fs::copy(released("share").join(name), folder.path().join(name))?;
    }
    let ledger: Value = serde_json::from_str(&fs::read_to_string(released("ledger.json"))?)?;
    let mut grants = ledger["grants"].as_array().unwrap().iter();
    let card = grants.find(|grant| grant["pod"] == "share").unwrap()["card"].as_str().unwrap();
    let counters = Limits::open(&Root::this_machine(), folder.path())?.counters(card).unwrap();
    assert_eq!((counters.contexts, counters.refusals), (1, 1));
    Ok(())
}
