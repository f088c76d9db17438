//! The links that call the driver: NVML, the cards' health, their daemons, and CUDA.

use std::time::{Duration, Instant};

use gpuyard_core::{
    diagnosis::{
        doctor::{Diagnosis, Link},
        module,
    },
    driver::resources::DriverResources,
    health::{
        Health,
        burst::{Bursts, SWITCHES, Verdict},
        log::{self, Report},
        vitals::{History, Reading, examine as examine_reading},
    },
    model::{
        cause::{self, Cause, Finding},
        gpu::{Gpu, Inventory},
        policy::HealthRules,
    },
    node::checks,
};

use super::{Subject, skipped, unchecked};
use crate::{
    Root, kernel, kernel_log,
    ledger::LedgerFile,
    process,
    selftest::Bench,
    stage,
    worker::{self, Worker, WorkerConnection, WorkerPool},
};

/// With persistence on, a healthy driver answers in a tenth of a second.
const QUICK: Duration = Duration::from_secs(4);
const SLOW_START: Duration = Duration::from_secs(2);

pub(super) fn examine(subject: Subject, resources: &DriverResources, diagnosis: &mut Diagnosis) {
    let root = subject.root;
    let libraries = match stage::borrow_libraries(root, &resources.driver) {
        Ok(libraries) => libraries,
        Err(error) => {
            diagnosis.record(Link::Nvml, "", [unchecked(&format!("{error:#}"))]);
            return;
        }
    };
    let (log, is_persistent) =
        (kernel_log::on_nvidia(root), root.exists("/run/nvidia-persistenced/socket"));
    let (pool, start) = (WorkerPool::default(), Instant::now());
    let mut nvml = pool.connect(if is_persistent { QUICK } else { worker::DEADLINE });
    let answer =
        Worker::start(libraries.path(), &pool).and_then(|worker| Ok((worker, nvml.cards()?)));
    let (_worker, inventory) = match answer {
        Ok(answer) => answer,
        Err(finding) => {
            let is_deeper = |cause: &Cause| {
                cause.severity == cause::Severity::Error
                    && cause.id != cause::DRIVER_LIBRARY_MISMATCH.id
            };
            let logged = module::logged(
                &format!("{}\n{}", log.unwrap_or_default(), finding.evidence),
                is_deeper,
            );
            // A card that has gone has been named already.
            let is_known =
                diagnosis.findings.iter().any(|known| known.cause == cause::GPU_FALLEN_OFF_BUS.id);
            diagnosis.record(Link::Nvml, "", Some(logged.unwrap_or(finding)).filter(|_| !is_known));
            return;
        }
    };
    let slow = (!is_persistent && start.elapsed() > SLOW_START).then(|| {
        cause::PERSISTENCE_OFF_SLOW_INIT.found(format!(
            "NVML took {:.1?} to start, and nvidia-persistenced does not run",
            start.elapsed()
        ))
    });
    diagnosis.record(Link::Nvml, format!("{} GPU(s)", inventory.gpus.len()), None);

    let (mut findings, fabric) = health(subject, resources, &inventory, &mut nvml, log.as_deref());
    findings.retain(|finding| diagnosis.findings.iter().all(|known| known.cause != finding.cause));
    let is_healthy = diagnosis.record(Link::Health, "no fault", findings);
    let daemons = fabric_manager(root, &inventory, fabric).into_iter().chain(slow);
    if !diagnosis.record(Link::Daemons, "none is missing", daemons) {
        return;
    }
    let usable =
        inventory.gpus.iter().find(|gpu| gpu.mig_enabled != Some(true)).filter(|_| is_healthy);
    let failure = match usable.map(|gpu| Bench { libraries: libraries.path(), gpu }.start()) {
        Some(started) => started.err().map(|error| match kernel::has_been_suspended(root) {
            true => cause::UVM_BROKEN_BY_SUSPEND.found(format!("since a suspend: {error:#}")),
            false => cause::SELFTEST_FAILED.found(format!("{error:#}")),
        }),
        None if is_healthy => Some(skipped(
            "CUDA was not started, since every card is in MIG mode",
            "run a CUDA program on one of the instances",
        )),
        None => Some(skipped(
            "CUDA was not started, since a card is faulty",
            "run it again once that is mended",
        )),
    };
    diagnosis.record(Link::Cuda, "starts", failure);
}

/// The cards' findings, with what is wrong with the fabric, which belongs to another link.
fn health(
    subject: Subject,
    resources: &DriverResources,
    inventory: &Inventory,
    nvml: &mut WorkerConnection,
    log: Option<&str>,
) -> (Vec<Finding>, Option<Finding>) {
    let ledger = LedgerFile::new(subject.root, subject.state_dir).peek();
    let rules = ledger.as_ref().map(|ledger| ledger.policy.health.clone()).unwrap_or_default();
    // An agent knows which of the log's faults have been repaired since.
    let known = ledger.filter(|ledger| {
        ledger.proven_in_boot.is_some() && ledger.proven_in_boot == kernel::boot_id(subject.root)
    });
    let mut findings = Vec::from_iter(
        (log.is_none() && known.is_none()).then(|| unchecked("the kernel's log cannot be read")),
    );
    let mut gpus = inventory.gpus.clone();
    let mut health = known.as_ref().map_or_else(
        || from_log(log.unwrap_or_default(), &gpus, &rules),
        |ledger| ledger.health.clone(),
    );
    let mut fabric = None;
    for gpu in &gpus {
        let reading = nvml.reading(gpu).unwrap_or(Reading::Silent);
        let is_contained = log::ends_contained(log.unwrap_or_default(), &gpu.pci);
        let mut seen =
            examine_reading(&reading, History { is_contained, ..History::default() }, &rules);
        let unready = seen
            .symptoms
            .extract_if(.., |symptom| symptom.finding.cause == cause::FABRIC_MANAGER_NOT_RUNNING.id)
            .next();
        let named = |finding: Finding| Finding {
            evidence: format!("{}: {}", gpu.label(), finding.evidence),
            ..finding
        };
        fabric = fabric.or(unready.map(|symptom| named(symptom.finding)));
        health.observe(&gpu.uuid, seen.symptoms, 0);
        findings.extend(seen.warnings.into_iter().map(named));
    }
    let remembered =
        known.iter().flat_map(|ledger| &ledger.inventory).flat_map(|inventory| &inventory.gpus);
    gpus.extend(
        remembered
            .filter(|gpu| {
                inventory.gpu(&gpu.uuid).is_none() && health.faults.contains_key(&gpu.uuid)
            })
            .cloned(),
    );
    findings.extend(gpus.iter().filter_map(|gpu| match (&known, health.faults.get(&gpu.uuid)) {
        (None, Some(fault)) => {
            Some(cause::by_id(&fault.cause)?.found(format!("{}: {}", gpu.label(), fault.evidence)))
        }
        _ => health.objection(&gpu.uuid, &gpu.label()),
    }));
    if gpus.len() == inventory.gpus.len() {
        let lost = checks::shortcomings(resources, inventory, &Default::default())
            .into_iter()
            .find(|finding| finding.cause == cause::GPU_HARDWARE_INIT_FAILURE.id);
        findings.extend(lost.map(|lost| {
            let is_deeper = |cause: &Cause| cause.severity == cause::Severity::Error;
            module::logged(&format!("{}\n{}", log.unwrap_or_default(), lost.evidence), is_deeper)
                .unwrap_or(lost)
        }));
    }
    (findings, fabric)
}

fn from_log(log: &str, gpus: &[Gpu], rules: &HealthRules) -> Health {
    let (mut health, mut bursts) = (Health::default(), Bursts::default());
    for report in log.lines().filter_map(Report::parse) {
        let verdict = bursts.judge(&report, 0, rules);
        for gpu in gpus.iter().filter(|gpu| {
            report.key() == SWITCHES || log::device(&gpu.pci).as_deref() == Some(report.key())
        }) {
            match verdict.clone() {
                Some(Verdict::Isolate(symptom)) => health.suffer(&gpu.uuid, symptom, 0),
                Some(Verdict::Relieve) => _ = health.faults.remove(&gpu.uuid),
                _ => {}
            }
        }
    }
    health
}

fn fabric_manager(
    root: &Root,
    inventory: &Inventory,
    reported: Option<Finding>,
) -> Option<Finding> {
    let has_switch = crate::has_nvswitch(root);
    let is_absent = || {
        has_switch
            && inventory.gpus.iter().any(Gpu::hides_its_fabric)
            && process::fabric_manager(root, None).is_none()
    };
    let unready = reported.or_else(|| {
        is_absent().then(|| {
            cause::FABRIC_MANAGER_NOT_RUNNING
                .found("there are NVSwitches, and no Fabric Manager runs")
        })
    });
    let Some(unready) = unready else {
        let is_enabled = root
            .list("/etc/systemd/system/multi-user.target.wants")
            .iter()
            .any(|unit| unit == "nvidia-fabricmanager.service");
        let is_alone = is_enabled
            && !has_switch
            && inventory
                .gpus
                .iter()
                .all(|gpu| gpu.compute_capability.as_ref().is_some_and(|cc| cc.number(0) != 10));
        return is_alone.then(|| {
            cause::FABRIC_MANAGER_WITHOUT_NVSWITCH
                .found("nvidia-fabricmanager is enabled, and the PCI bus has no NVSwitch")
        });
    };
    let log = root.read("/var/log/fabricmanager.log").unwrap_or_default();
    let last_lines = Vec::from_iter(log.lines().rev().take(20)).join("\n");
    let is_deeper = |cause: &Cause| {
        [cause::FABRIC_MANAGER_VERSION_MISMATCH.id, cause::NVLSM_MISSING.id].contains(&cause.id)
    };
    module::logged(&last_lines, is_deeper).or(Some(unready))
}
