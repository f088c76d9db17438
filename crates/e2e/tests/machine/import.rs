//! `import`, from files as they are saved to values that the chart takes.

use std::{fs, process::Command};

use serde_json::Value;
use testbed::{cluster::chart, run::Run, tools};

use crate::BUILT;

const CONFIG: &str = "version: v1\r
flags: { failOnInitError: true }\r
sharing: { timeSlicing: { resources: [{ name: nvidia.com/gpu, replicas: 4 }] } }\r
";

fn import() -> Command {
    let mut command = Command::new(&BUILT.gpuyard);
    command.arg("import");
    command
}

#[test]
fn a_config_from_powershell_becomes_the_charts_policy() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let utf16 = [0xfeff].into_iter().chain(CONFIG.encode_utf16()).flat_map(u16::to_le_bytes);
    fs::write(&file, Vec::from_iter(utf16)).unwrap();
    let output = import().arg(file.path()).output().unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().starts_with("note: flags.failOnInitError"));

    let policy = Command::new(tools::HELM.program("helm").unwrap())
        .words("template --kube-version 1.34.3 --values - --show-only templates/policy.yaml")
        .arg(chart())
        .feed(&String::from_utf8(output.stdout).unwrap())
        .unwrap();
    let spec: Value = serde_json::from_str(policy.split_once("spec: ").unwrap().1).unwrap();
    let piped: Value =
        serde_json::from_str(&import().words("-o json").feed(CONFIG).unwrap()).unwrap();
    assert_eq!(spec["timeSlicing"]["resources"][0]["replicas"], 4);
    assert_eq!(spec["timeSlicing"], piped["values"]["policy"]["timeSlicing"]);
}

#[test]
fn a_file_that_cannot_be_read_is_named_and_nothing_is_printed() {
    for (path, complaint) in [("/dev/zero", "larger than 4 MiB"), ("/absent", "No such file")] {
        let output = import().arg(path).output().unwrap();
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(error.contains(path) && error.contains(complaint), "{error}");
        assert_eq!((output.status.code(), &*output.stdout), (Some(1), &[][..]));
    }
}
