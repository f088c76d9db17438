//! What ails a card, and the faults that can be given to one.

use std::{
    fs::{self, File},
    io::Write,
    path::Path,
    str::FromStr,
};

use anyhow::{Context, Result, bail, ensure};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::{library, live, machine::Gpu, put, state::State};

pub const KINDS: &str = "xid=N, xid-line=N, xid-event=N, sxid=N, needs=reset, needs=reboot, needs=system-reboot, lost, hang, unreadable, ecc, contained, correctable, retired=N, \
    remap-pending, remap-failed, remap-unreadable, fabric, nvlink, thermal, power-brake, broken, suspend, no-samples, mig-halfway, exclusive, prohibited, storm=LINES or clear";
pub(crate) const LOG: &str = "dev/kmsg";
/// What a reboot does not cure.
const WEAR: &str = "var/lib/simulator/wear.json";
const THERMAL: u64 = 0x48;
const POWER_BRAKE: u64 = 0x88;
pub const PROHIBITED: u32 = 2;
pub const EXCLUSIVE_PROCESS: u32 = 3;
pub const FABRIC_MANAGER_SOCKET: &str = "run/nvidia-fabricmanager/socket";

/// Pairs are of correctable and uncorrectable errors.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Health {
    /// Each is absent on a card that does not report it.
    pub volatile: Option<[u64; 2]>,
    pub aggregate: Option<[u64; 2]>,
    pub retired: Option<[u64; 2]>,
    pub remapped: Option<[u64; 2]>,
    pub is_pending: bool,
    pub has_remap_failed: bool,
    pub is_remap_unreadable: bool,
    /// NVML's mask.
    pub slowdowns: u64,
    pub recovery_action: u32,
    pub is_lost: bool,
    pub is_hung: bool,
    pub is_unreadable: bool,
    pub is_fabric_down: bool,
    pub links_down: u32,
    /// It looks well, but CUDA fails on it.
    pub is_broken: bool,
    /// CUDA does not start, as after a suspend.
    pub is_uvm_broken: bool,
    /// It tells no process's use of its time.
    pub has_no_samples: bool,
    /// The next compute instance cannot be made, which leaves its GPU instance bare.
    pub fails_halfway: bool,
    /// NVML's number for it.
    pub compute_mode: u32,
    /// Since the boot.
    pub xids: Vec<u32>,
}

impl Health {
    pub(crate) fn sound(remaps_rows: bool) -> Self {
        let (remapped, retired) = (remaps_rows.then_some([0; 2]), (!remaps_rows).then_some([0; 2]));
        Self {
            volatile: Some([0; 2]),
            aggregate: Some([0; 2]),
            retired,
            remapped,
            ..Self::default()
        }
    }

    fn after_reset(&self) -> Self {
        let Self { aggregate, retired, remapped, has_remap_failed, is_broken, .. } = *self;
        let volatile = self.volatile.map(|_| [0; 2]);
        Self {
            volatile,
            aggregate,
            retired,
            remapped,
            has_remap_failed,
            is_broken,
            ..Self::default()
        }
    }
}

pub(crate) fn find<'a>(state: &'a mut State, name: &str) -> Result<&'a mut Gpu> {
    let answers = |(index, gpu): &(usize, &mut Gpu)| {
        [index.to_string(), gpu.uuid.clone(), gpu.pci.address()].contains(&name.into())
    };
    Ok(state
        .machine
        .gpus
        .iter_mut()
        .enumerate()
        .find(answers)
        .with_context(|| format!("there is no GPU {name}"))?
        .1)
}

fn number<T: FromStr>(text: &str) -> Result<T> {
    text.parse().ok().with_context(|| format!("{text:?} is not a number"))
}

/// `kind` is one of [`KINDS`]. An Xid names the card's first process, if it has one.
pub fn inject(root: &Path, card: &str, kind: &str) -> Result<()> {
    let mut state = State::load(root)?;
    let gpu = find(&mut state, card)?;
    let (address, pid) = (gpu.pci.address(), library::users(root, gpu)?.contexts);
    let who = pid.map_or("pid='<unknown>', name=<unknown>".into(), |pid| {
        format!("pid={pid}, name=cuda-client")
    });
    let (health, mut lines) = (&mut gpu.health, Vec::new());
    let line = |code: u32, text: &str| {
        format!("NVRM: Xid (PCI:{}): {code}, {who}, {text}", address.trim_end_matches(".0"))
    };
    let mut xid = |health: &mut Health, code: u32, text: &str| {
        health.xids.push(code);
        lines.push(line(code, text));
    };
    let add = |pair: &mut Option<[u64; 2]>, at: usize, count: u64| {
        pair.get_or_insert_default()[at] += count
    };
    match kind.split_once('=').unwrap_or((kind, "")) {
        ("xid", "79") => {
            health.is_lost = true;
            xid(health, 79, "GPU has fallen off the bus.");
        }
        ("xid", code) => xid(health, number(code)?, "Ch 00000008"),
        // These are an Xid's two copies, of which a busy node may get either late.
        ("xid-line", code) => lines.push(line(number(code)?, "Ch 00000008")),
        ("xid-event", code) => health.xids.push(number(code)?),
        ("needs", what @ ("reset" | "reboot" | "system-reboot")) => {
            let (action, name) = match what {
                "reset" => (1, "GPU Reset Required"),
                "reboot" => (2, "Node Reboot Required"),
                _ => (7, "System Reboot Required"),
            };
            health.recovery_action = action;
            xid(
                health,
                154,
                &format!("GPU recovery action changed from 0x0 (None) to {action:#x} ({name})"),
            );
        }
        ("ecc", "") => {
            [&mut health.volatile, &mut health.aggregate]
                .into_iter()
                .for_each(|pair| add(pair, 1, 1));
            xid(health, 48, "An uncorrectable double bit error (DBE) has been detected");
        }
        // The counters and the pending repair are as for an error that was not contained.
        ("contained", "") => {
            [&mut health.volatile, &mut health.aggregate, &mut health.remapped]
                .into_iter()
                .for_each(|pair| add(pair, 1, 1));
            health.is_pending = true;
            xid(health, 94, "Contained: SM (0x1). RST: No, D-RST: No");
            xid(health, 63, "Row Remapper: New row marked for remapping");
        }
        ("sxid", code) => lines.push(format!(
            "nvidia-nvswitch0: SXid (PCI:0000:fe:00.0): {}, Fatal, Link 4",
            number::<u32>(code)?
        )),
        ("storm", count) => {
            lines =
                vec![line(13, "Graphics SM Warp Exception"); number::<usize>(count)?.min(1_000_000)]
        }
        ("lost", "") => health.is_lost = true,
        ("hang", "") => health.is_hung = true,
        ("unreadable", "") => health.is_unreadable = true,
        ("correctable", "") => [&mut health.volatile, &mut health.aggregate]
            .into_iter()
            .for_each(|pair| add(pair, 0, 20_000)),
        ("retired", count) => add(&mut health.retired, 1, number::<u32>(count)?.into()),
        ("remap-pending" | "remap-failed", "") => {
            add(&mut health.remapped, 1, 1);
            *(if kind == "remap-failed" {
                &mut health.has_remap_failed
            } else {
                &mut health.is_pending
            }) = true;
        }
        ("remap-unreadable", "") => health.is_remap_unreadable = true,
        ("fabric" | "nvlink", "") if gpu.nvlinks == 0 => {
            bail!("this card has no NVLink; use a100 or h100")
        }
        ("fabric", "") => health.is_fabric_down = true,
        ("nvlink", "") => health.links_down += 1,
        ("thermal", "") => health.slowdowns = THERMAL,
        ("power-brake", "") => health.slowdowns = POWER_BRAKE,
        ("broken", "") => health.is_broken = true,
        ("suspend", "") => health.is_uvm_broken = true,
        ("mig-halfway", "") => health.fails_halfway = true,
        ("no-samples", "") => health.has_no_samples = true,
        ("exclusive", "") => health.compute_mode = EXCLUSIVE_PROCESS,
        ("prohibited", "") => health.compute_mode = PROHIBITED,
        ("clear", "") => {
            *health =
                Health { xids: health.xids.clone(), ..Health::sound(gpu.compute_capability.0 >= 8) }
        }
        _ => bail!("{kind} is no fault; use {KINDS}"),
    }
    let wear = Vec::from_iter(state.machine.gpus.iter().map(|gpu| gpu.health.after_reset()));
    put(&root.join(WEAR), serde_json::to_vec(&wear)?)?;
    log(root, &lines)?;
    state.save(root)
}

/// In the format of `/dev/kmsg`. A line's number is its place in the file.
fn log(root: &Path, lines: &[String]) -> Result<()> {
    let path = root.join(LOG);
    ensure!(
        path.symlink_metadata()?.is_file(),
        "{} is not a simulated kernel's log",
        path.display()
    );
    let mut file = File::options().append(true).open(path)?;
    file.lock()?;
    let time = clock_gettime(ClockId::Monotonic);
    let (micros, first) = (time.tv_sec * 1_000_000 + time.tv_nsec / 1000, file.metadata()?.len());
    let records = String::from_iter(
        (first..).zip(lines).map(|(number, line)| format!("4,{number},{micros},-;{line}\n")),
    );
    Ok(file.write_all(records.as_bytes())?)
}

pub(crate) fn restore_wear(root: &Path, gpus: &mut [Gpu]) {
    let wear = fs::read(root.join(WEAR))
        .ok()
        .and_then(|bytes| serde_json::from_slice::<Vec<_>>(&bytes).ok());
    gpus.iter_mut().zip(wear.unwrap_or_default()).for_each(|(gpu, health)| gpu.health = health);
}

/// As `nvidia-smi -r`, which even an open NVML stands in the way of. `cards` has commas between them.
pub fn reset(root: &Path, cards: &str) -> Result<()> {
    let mut state = State::load(root)?;
    let is_joined = |gpu: &Gpu| gpu.nvlinks > 0 && gpu.compute_capability.0 < 8;
    let joined = state.machine.gpus.iter().filter(|gpu| is_joined(gpu)).count();
    // The daemons let go of a card only when they are asked, through the caller's own /var/run.
    let is_out_of_reach =
        |socket: &str| root.join(socket).exists() && !Path::new("/var").join(socket).exists();
    let is_held = [live::DOOR, FABRIC_MANAGER_SOCKET].into_iter().any(is_out_of_reach);
    for card in cards.split(',') {
        let gpu = find(&mut state, card)?;
        let (address, users) = (gpu.pci.address(), library::users(root, gpu)?);
        ensure!(
            !gpu.health.is_lost,
            "Unable to determine the device handle for GPU {address}: GPU is lost"
        );
        ensure!(
            !is_held && users.contexts.or(users.monitors).is_none(),
            "GPU {address} is in use by another client"
        );
        ensure!(
            !is_joined(gpu) || cards.split(',').count() >= joined,
            "GPU {address} must be reset together with its NVLink peers"
        );
        gpu.health = Health { xids: gpu.health.xids.clone(), ..gpu.health.after_reset() };
        gpu.reset_mig();
    }
    state.save(root)
}
