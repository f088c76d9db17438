//! Cards that differ from the usual in what NVML says of them.

use std::fs;

use gpuyard_core::{
    health::vitals::Reading,
    model::policy::{NodePolicy, Offering},
    node::{advertise, checks},
};
use gpuyard_formats::{Convert, v1alpha1};
use gpuyard_sim::{health::inject, install::Layout};
use serde_json::json;

use crate::Sim;

fn report(sim: &Sim, words: &str) -> String {
    String::from_utf8(sim.gpuyard(words).stdout).unwrap()
}

#[test]
fn a_hung_card_does_not_hide_the_next() {
    let sim = Sim::new("t4*2", Layout::Ubuntu);
    let (_listed, mut line, gpus) = sim.cards();
    inject(sim.dir(), "0", "hang").unwrap();
    assert_eq!(line.processes(&gpus[1].uuid), Ok(Vec::new()));
    // As after the agent's restart, when no inventory has come through yet.
    let (_new, mut line) = sim.worker();
    assert!(matches!(line.reading(&gpus[1]), Ok(Reading::Vitals(_))));
}

#[test]
fn all_36_links_count() {
    let sim = Sim::new("rubin*2", Layout::Ubuntu);
    let (_worker, mut line) = sim.worker();
    assert_eq!(line.inventory(&[]).unwrap().links[0].nvlinks, 36);
}

#[test]
fn a_card_with_unified_memory_has_the_machines() {
    let memory = fs::read_to_string("/proc/meminfo").unwrap();
    let kib: u64 = memory.split_whitespace().nth(1).unwrap().parse().unwrap();
    let sim = Sim::new("gb10", Layout::Ubuntu);
    assert_eq!(sim.cards().2[0].sellable().0, kib >> 10);
}

#[test]
fn a_card_for_one_process_or_none_is_offered_only_whole() {
    let sim = Sim::new("t4*3", Layout::Ubuntu);
    inject(sim.dir(), "0", "exclusive").and(inject(sim.dir(), "1", "prohibited")).unwrap();
    let (_worker, mut line) = sim.worker();
    let inventory = line.cards().unwrap();
    let sliced = json!({ "timeSlicing": { "resources": [{ "replicas": 4 }] } });
    let (plain, sliced): (Offering, Offering) = (
        Offering::default(),
        serde_json::from_value::<v1alpha1::Offering>(sliced).unwrap().convert(),
    );
    let offers = inventory.gpus.iter().map(|gpu| {
        (plain.takes_shares(gpu), advertise::planned(gpu, &inventory.gpus, &sliced).unwrap().len())
    });
    assert!(offers.eq([(false, 1), (false, 1), (true, 4)]));
    let findings = checks::shortcomings(&sim.resources(), &inventory, &NodePolicy::default());
    assert!(
        findings.iter().map(|finding| &finding.cause).eq(["gpu-compute-mode-exclusive"; 2].iter())
    );
}

#[test]
fn blackwell_is_paced_by_the_newer_call_and_a_card_with_neither_says_so() {
    let sim = Sim::new("b200", Layout::Ubuntu);
    let tested = report(&sim, "selftest");
    // How near it comes depends on how busy this machine is. Unpaced, it would run at 100%.
    let percent =
        tested.split("a share of 30% ran at ").nth(1).and_then(|rest| rest.split('%').next());
    assert!(percent.is_some_and(|percent| percent.parse::<u32>().unwrap() < 70), "{tested}");
    inject(sim.dir(), "0", "no-samples").unwrap();
    assert!(report(&sim, "selftest").contains("the driver does not report each process's use"));
}

fn raises_no_alarm_about_its_module(spec: &str) {
    let report = report(&Sim::new(spec, Layout::Ubuntu), "doctor");
    assert!(report.contains("starts") && !report.contains("gpu-needs-open-module"), "{report}");
}

#[test]
fn blackwell_raises_no_alarm_about_its_module() {
    raises_no_alarm_about_its_module("b200");
}

#[test]
#[cfg_attr(not(has_data), ignore = "needs the captures of GPUYARD_DATA")]
fn nor_does_a_real_gb200() {
    let capture = testbed::data_dir().join("smi/xml/nvidia-hw-gb200.xml");
    raises_no_alarm_about_its_module(&capture.to_string_lossy());
}
