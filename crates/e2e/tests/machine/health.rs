//! The health rules, on real kernel logs and on real captures read through the driver worker.

use std::{collections::BTreeSet, fs, path::Path, thread, time::Duration};

use gpuyard_core::{
    health::{
        Health,
        burst::{Bursts, Verdict},
        log::{Record, Report, ends_contained},
        vitals::{History, examine},
    },
    model::{gpu::Gpu, policy::HealthRules},
};
use gpuyard_host::{kernel_log, worker::WorkerPool};
use gpuyard_sim::{
    health::{inject, reset},
    install::Layout,
};

use crate::{Sim, real_data};

fn stem(path: &Path) -> &str {
    path.file_stem().unwrap().to_str().unwrap()
}

/// Each fault, then each cause that was only told.
fn judge(log: &str) -> String {
    let (mut health, mut bursts, mut told) =
        (Health::default(), Bursts::default(), BTreeSet::new());
    for line in log.lines() {
        let start = ["NVRM: ", "nvidia-nvswitch"].iter().find_map(|start| line.find(start));
        let message =
            Record::parse(line).map_or(&line[start.unwrap_or(0)..], |record| record.message);
        let Some(report) = Report::parse(message) else { continue };
        match bursts.judge(&report, 0, &HealthRules::default()) {
            Some(Verdict::Isolate(symptom)) => health.suffer(&report.key().into(), symptom, 0),
            Some(Verdict::Tell(finding, _)) => _ = told.insert(finding.cause),
            _ => {}
        }
    }
    let faults = health.faults.iter().map(|(device, fault)| {
        let first: Vec<_> = fault.evidence.split([' ', ',']).take(2).collect();
        format!("{device} {} {} {:?}", first.join(" "), fault.cause, fault.repair)
    });
    Vec::from_iter(faults.chain(told)).join(", ")
}

#[test]
#[cfg_attr(not(has_data), ignore = "needs the captures of GPUYARD_DATA")]
fn real_kernel_logs_are_judged_correctly() {
    for path in real_data("kmsg") {
        let wanted = match stem(&path) {
            "gpud-xid-119" => "0000:9b:00 Xid 119 gsp-firmware-failure Reset",
            "gpud-xid-48-63-94-chain" => "0000:19:00 Xid 48 uncorrectable-ecc Reset",
            "gpud-xid-13-storm" => "application-xid",
            "gpud-sxid-20034" => "NVSwitch SXid 20034 nvlink-failure Reboot",
            // Not one timeline: two of its cards show only their driver's verdict first.
            "gpud-nvlink5-lines" => {
                "0008:01:00 Xid 149 nvlink-failure Reset, 0009:01:00 Xid 149 nvlink-failure Reset, \
                 0018:01:00 Xid 154 gpu-fault Reset, 0019:01:00 Xid 154 gpu-fault Reset"
            }
            _ => "",
        };
        assert_eq!(judge(&fs::read_to_string(&path).unwrap()), wanted, "{path:?}");
    }
}

/// The cause and cure of each symptom of any card, then the cause of each warning.
fn examine_all(sim: &Sim, gpus: &[Gpu]) -> String {
    let ((_worker, mut nvml), mut seen) = (sim.worker(), Vec::new());
    let log = kernel_log::on_nvidia(&sim.root()).unwrap();
    for gpu in gpus {
        let history =
            History { is_contained: ends_contained(&log, &gpu.pci), ..History::default() };
        let found = examine(&nvml.reading(gpu).unwrap(), history, &HealthRules::default());
        seen.extend(
            found
                .symptoms
                .iter()
                .map(|symptom| format!("{} {:?}", symptom.finding.cause, symptom.repair)),
        );
        seen.extend(found.warnings.into_iter().map(|warning| warning.cause));
    }
    seen.join(", ")
}

#[test]
#[cfg_attr(not(has_data), ignore = "needs the captures of GPUYARD_DATA")]
fn real_captures_show_their_faults_and_no_others() {
    for path in real_data("smi/xml") {
        let wanted = match stem(&path) {
            "pai-retired_pages" => "uncorrectable-ecc Reset, gpu-memory-repair-pending Reset",
            _ => "",
        };
        let sim = Sim::new(path.to_str().unwrap(), Layout::Ubuntu);
        assert_eq!(examine_all(&sim, &sim.cards().2), wanted, "{path:?}");
    }
}

#[test]
fn polling_finds_each_fault() {
    let sim = Sim::new("h100*2", Layout::Ubuntu);
    let (.., gpus) = sim.cards();
    for (kind, wanted) in [
        ("lost", "gpu-fallen-off-bus Reboot"),
        ("unreadable", "gpu-hardware-init-failure Wait"),
        ("contained", "uncorrectable-ecc, gpu-memory-repair-pending"),
        ("ecc", "uncorrectable-ecc Reset"),
        ("correctable", "gpu-memory-worn"),
        ("retired=61", "gpu-memory-worn Replace"),
        ("remap-pending", "gpu-memory-repair-pending Reset"),
        ("remap-failed", "gpu-memory-worn Replace"),
        ("remap-unreadable", "gpu-hardware-init-failure Wait"),
        ("needs=reboot", "gpu-fault Reboot"),
        ("needs=system-reboot", "gpu-fault Reboot"),
        ("fabric", "fabric-manager-not-running Wait"),
        ("power-brake", "gpu-slowed-down"),
        ("xid=31", ""),
    ] {
        ["clear", kind].iter().for_each(|kind| inject(sim.dir(), "1", kind).unwrap());
        assert_eq!(examine_all(&sim, &gpus), wanted, "{kind}");
    }
}

#[test]
fn nvml_tells_of_an_xid_even_on_a_card_that_has_gone() {
    let sim = Sim::new("t4*2", Layout::Ubuntu);
    let (_worker, mut nvml) = sim.worker();
    let mut hear = |card: &str, kind: &str| {
        thread::scope(|scope| {
            let heard = scope.spawn(|| nvml.xids().unwrap());
            // The first call subscribes, and misses what came before.
            while !heard.is_finished() {
                inject(sim.dir(), card, kind).unwrap();
                thread::sleep(Duration::from_millis(100));
            }
            heard.join().unwrap()
        })
    };
    assert_eq!(hear("0", "xid=31"), [("0000:1a:00.0".into(), 31)]);
    let heard = [(); 2].map(|()| hear("1", "xid=79")).concat();
    assert!(heard.contains(&("0000:21:00.0".into(), 79)), "{heard:?}");
}

#[test]
fn a_dropped_worker_does_not_stand_in_the_way_of_a_reset() {
    let (sim, pool) = (Sim::new("t4", Layout::Ubuntu), WorkerPool::default());
    // The kill can win the race by itself, so one round would prove little.
    for _ in 0..10 {
        let (worker, mut nvml) = sim.worker_in(&pool);
        nvml.cards().unwrap();
        assert!(reset(sim.dir(), "0").unwrap_err().to_string().contains("in use"));
        drop(worker);
        pool.wait_for_exits();
        reset(sim.dir(), "0").unwrap();
    }
}
