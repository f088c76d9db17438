//! `explain` on real reports, logs and captures.

use std::fs;

use gpuyard_core::{diagnosis::explain::explain, model::cause};
use serde_json::Value;
use testbed::data_dir;

use crate::real_data;

fn ids(text: &str) -> Vec<&'static str> {
    explain(text).causes.iter().map(|cause| cause.id).collect()
}

#[test]
#[cfg_attr(not(has_data), ignore = "needs the captures of GPUYARD_DATA")]
fn real_reports_give_their_true_cause() {
    let read = |name: &str| fs::read_to_string(data_dir().join("errors").join(name)).unwrap();
    for line in read("cases.jsonl").lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let found = ids(case["input"].as_str().unwrap());
        let allowed = if case["decidable"] == true { 1 } else { 5 };
        assert!(found.iter().take(allowed).any(|id| case["cause"] == *id), "{found:?} for {case}");
    }
    for id in read("causes.tsv").lines().skip(1).filter_map(|line| line.split('\t').next()) {
        assert!(cause::by_id(id).is_some_and(|cause| !cause.signs.is_empty()), "{id} has no sign");
    }
}

#[test]
#[cfg_attr(not(has_data), ignore = "needs the captures of GPUYARD_DATA")]
fn real_captures_show_their_faults_and_no_others() {
    let folders =
        ["kmsg", "smi/xml", "smi/text", "smi/captures", "smi/topo", "host", "runtime-configs"];
    let mut wrong = Vec::new();
    for path in folders.into_iter().flat_map(real_data) {
        let name =
            path.file_stem().unwrap().to_str().unwrap().trim_start_matches("gpud-").to_owned();
        let wanted = match &*name {
            "xid-119" | "q-535.154.05.out.3.valid" | "table-525.125.06.out.0.valid" => {
                "gsp-firmware-failure"
            }
            "xid-13-storm" => "application-xid",
            "xid-48-63-94-chain" | "pai-retired_pages" => "uncorrectable-ecc",
            "sxid-20034" | "nvlink5-lines" => "nvlink-failure",
            "q-535.129.03.out.0.valid.a10" => "gpu-memory-repair-pending",
            "q-535.161.08.out.0.valid" | "q-535.183.01.out.0.valid" => "gpu-slowed-down",
            _ => "",
        };
        let found = ids(&String::from_utf8_lossy(&fs::read(&path).unwrap()));
        wrong.extend((found.first().copied().unwrap_or("") != wanted).then_some((name, found)));
    }
    assert_eq!(wrong, []);
}

#[test]
#[cfg_attr(not(has_data), ignore = "needs the captures of GPUYARD_DATA")]
fn reports_in_other_programs_words_give_their_cause_first() {
    let wanted = "fabric-manager-not-running gpu-memory-exhausted gpu-memory-exhausted ldconfig-failed driver-library-mismatch \
        kernel-module-build-failed driver-in-use pci-bar-unassigned musl-image imex-channel-missing topology-affinity-unmet \
        fabric-manager-restarted uvm-broken-by-suspend vgpu-unlicensed toolkit-too-old-for-driver driver-image-unavailable \
        persistenced-socket-missing gpu-error-unknown";
    let cases = fs::read_to_string(data_dir().join("failing/explain.jsonl")).unwrap();
    let first = |line| {
        let case: Value = serde_json::from_str(line).unwrap();
        ids(case["input"].as_str().unwrap()).first().copied().unwrap_or_default()
    };
    assert_eq!(Vec::from_iter(cases.lines().map(first)), Vec::from_iter(wanted.split(' ')));
}

/// Counts the cases: all, those whose first answer is right, those that list their cause, and those with a certain answer that is wrong.
fn score(cases: &str) -> [usize; 4] {
    cases.lines().fold([0; 4], |[all, first, listed, wrong], line| {
        let case: Value = serde_json::from_str(line).unwrap();
        let wanted =
            cause::by_id(case["want"].as_str().unwrap()).unwrap_or(&cause::GPU_ERROR_UNKNOWN);
        let explanation = explain(case["input"].as_str().unwrap());
        let place = explanation.causes.iter().position(|it| it.id == wanted.id);
        let [is_first, is_listed, is_wrong] =
            [place == Some(0), place.is_some(), place.is_none() && explanation.decided]
                .map(usize::from);
        [all + 1, first + is_first, listed + is_listed, wrong + is_wrong]
    })
}

#[test]
fn solved_reports_score_no_worse_than_the_docs_say() {
    for (cases, least) in [
        (include_str!("../../reports/known.jsonl"), [126, 146]),
        (include_str!("../../reports/set-aside.jsonl"), [21, 29]),
    ] {
        let [all, first, listed, wrong] = score(cases);
        println!("of {all}: {first} right, {listed} listed, {wrong} certain and wrong");
        assert!(first >= least[0] && listed >= least[1] && wrong * 50 < all);
    }
}
