//! What the inventory, the health checks and the governor assume of NVML.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::MetadataExt,
    thread,
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use gpuyard_core::{
    driver::device_nodes,
    sharing::usage::{self, SAMPLE_PERIOD, Sample},
};
use gpuyard_host::{
    Root,
    cuda::Kernel,
    kernel,
    nvml::{
        MAX_NVLINKS, raw,
        usage::{processes, samples},
    },
};
use nvml_wrapper::{Device, bitmasks::event::EventTypes, error::NvmlError};

use super::{Assumption, Card, start_nvml};
use crate::report::{judge, skip};

pub(super) const ASSUMPTIONS: &[Assumption] = &[
    ("NVML's driver version is the kernel module's", version),
    ("NVML's indexes follow PCI order", pci_order),
    ("a card's minor number names its node, whose major number is 195", minor),
    ("a card has one handle, whether found by index, by UUID or by sysfs's address", one_handle),
    ("a card's memory is what is used, free and reserved", memory_adds_up),
    ("no card has an NVLink beyond those that gpuyard reads", no_more_links),
    ("a field that a card lacks fails alone, and not its whole query", lone_field),
    ("remapped rows can be read, or are not supported", remapped_rows),
    ("any user can wait for a card's Xids, and the wait times out", xid_events),
    ("NVML counts its starts, so that one shutdown leaves the other user alone", counted_starts),
    ("a process with a context is listed once", listed_once),
    ("a busy process is sampled every 200 ms, in µs since 1970", |card| sampling(card, samples)),
    ("nvmlDeviceGetProcessesUtilizationInfo samples likewise", newer_sampling),
];

fn version(card: &Card<'_>) -> Result<String> {
    let library = card.device.nvml().sys_driver_version()?;
    let module = kernel::loaded_version(&Root::this_machine()).map(|version| version.to_string());
    judge(
        module.as_ref() == Some(&library),
        format!("{library} and {}", module.unwrap_or_default()),
    )
}

fn pci_order(card: &Card<'_>) -> Result<String> {
    let nvml = card.device.nvml();
    let address = |index| nvml.device_by_index(index).and_then(|device| device.pci_info()).ok();
    let all = Vec::from_iter((0..nvml.device_count()?).filter_map(address).map(|pci| pci.bus_id));
    judge(all.is_sorted(), all.join(" "))
}

fn minor(card: &Card<'_>) -> Result<String> {
    let node = device_nodes::card_node(card.gpu.minor);
    let number = fs::metadata(&node)?.rdev();
    let (major, minor) = (rustix::fs::major(number), rustix::fs::minor(number));
    judge((major, minor) == (195, card.gpu.minor), format!("{node} is {major}:{minor}"))
}

fn one_handle(card: &Card<'_>) -> Result<String> {
    let nvml = card.device.nvml();
    let others =
        [nvml.device_by_uuid(&*card.gpu.uuid)?, nvml.device_by_pci_bus_id(&*card.gpu.pci)?];
    let handles = BTreeSet::from_iter(others.iter().chain([&card.device]).map(raw::identity));
    judge(handles.len() == 1, format!("{} handle(s)", handles.len()))
}

fn memory_adds_up(card: &Card<'_>) -> Result<String> {
    let [Some(total), Some(used), Some(free), Some(reserved)] = raw::memory(&card.device) else {
        return skip("the card or the driver does not report all four");
    };
    let [total_mib, used_mib, free_mib, reserved_mib] =
        [total, used, free, reserved].map(|bytes| bytes >> 20);
    judge(
        total.abs_diff(used + free + reserved) <= 1 << 20,
        format!("{total_mib} MiB, against {used_mib} + {free_mib} + {reserved_mib}"),
    )
}

fn no_more_links(card: &Card<'_>) -> Result<String> {
    let is_live = |link: &u32| card.device.link_wrapper_for(*link).is_active().unwrap_or(false);
    let live = Vec::from_iter((0..2 * MAX_NVLINKS).filter(is_live));
    judge(live.iter().all(|&link| link < MAX_NVLINKS), format!("{} are up", live.len()))
}

fn lone_field(card: &Card<'_>) -> Result<String> {
    // One past the end of any driver's table, and the number of NVLinks.
    const IDS: [u32; 2] = [1023, 91];
    let [alone] = raw::fields(&card.device, [IDS[1]]);
    if alone.is_none() {
        return skip("the card lacks the field that this check reads");
    }
    let both = raw::fields(&card.device, IDS);
    judge(matches!(both, [None, Some(_)]), format!("an unknown and a known field gave {both:?}"))
}

fn remapped_rows(card: &Card<'_>) -> Result<String> {
    match raw::remapped_rows(&card.device) {
        Err(NvmlError::NotSupported) => Ok("not supported".into()),
        rows => Ok(format!("{:?}", rows?)),
    }
}

fn xid_events(card: &Card<'_>) -> Result<String> {
    if !card.device.supported_event_types()?.contains(EventTypes::CRITICAL_XID_ERROR) {
        return skip("the card has no such events");
    }
    let set = card.device.nvml().create_event_set()?;
    let set =
        card.device.register_events(EventTypes::CRITICAL_XID_ERROR, set).map_err(|e| e.error)?;
    let waited = set.wait(50).map(|event| event.event_data);
    judge(matches!(waited, Err(NvmlError::Timeout)), format!("{waited:?}"))
}

fn counted_starts(card: &Card<'_>) -> Result<String> {
    start_nvml()?.shutdown()?;
    Ok(format!("{} still answers", card.device.name()?))
}

fn listed_once(card: &Card<'_>) -> Result<String> {
    let before = processes(&card.device)?;
    card.context()?;
    let mut added = processes(&card.device)?;
    added.retain(|process| before.iter().all(|old| old.pid != process.pid));
    ensure!(added.len() == 1, "a context added {} processes", added.len());
    let is_own = added[0].pid == std::process::id();
    Ok(if is_own { "by its own PID" } else { "by its PID in another namespace" }.into())
}

fn now_micros() -> Result<u64> {
    Ok(SystemTime::UNIX_EPOCH.elapsed()?.as_micros() as u64)
}

/// Asks as the governor does, and adds the samples up as it does.
fn sampling(
    card: &Card<'_>,
    ask: fn(&Device<'_>, u64) -> Result<Vec<Sample>, NvmlError>,
) -> Result<String> {
    const PERIODS: u64 = 15;
    let kernel = Kernel::new(card.context()?, 1)?;
    let time = Duration::from_micros((PERIODS + 2) * SAMPLE_PERIOD);
    thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let (mut seen, mut busy, mut count) = (now_micros()?, 0.0, 0);
            for _ in 0..PERIODS {
                thread::sleep(Duration::from_micros(SAMPLE_PERIOD));
                let samples = ask(&card.device, seen)?;
                busy += usage::busy_seconds(&samples, seen, SAMPLE_PERIOD).map(|s| s.1).sum::<f64>();
                count += samples.len();
                seen = samples.iter().map(|sample| sample.micros).fold(seen, u64::max);
            }
            let percent = 1e8 * busy / (PERIODS * SAMPLE_PERIOD) as f64;
            let age = now_micros()?.abs_diff(seen) / 1000;
            judge(
                (75.0..=110.0).contains(&percent) && age < 1000,
                format!("{count} samples in 3 s came to {percent:.0}% of the time, the last {age} ms old"),
            )
        });
        kernel.keep_busy(time)?;
        watcher.join().unwrap_or_else(|_| judge(false, "the check crashed".into()))
    })
}

fn newer_sampling(card: &Card<'_>) -> Result<String> {
    if let Err(NvmlError::NotSupported) = raw::process_samples(&card.device, now_micros()?) {
        return skip("the driver or the card lacks that call");
    }
    sampling(card, |device, after| match raw::process_samples(device, after) {
        Err(NvmlError::NotFound) => Ok(Vec::new()),
        samples => samples,
    })
}
