//! What the containers have written down, and whether it is what they were promised.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
};

use anyhow::{Context, Result, ensure};
use testbed::cluster::Cluster;

use super::{KINDS, LAYOUT, MIG, NODES, SLICED, SLICES};

pub(super) const FOLDER: &str = "/var/log/soak";
/// Has the time of each of the node's reboots.
pub(super) const REBOOTS: &str = "/var/log/reboots";
const SELLABLE_MIB: u64 = 14_912;
/// In seconds: a few of its looks, on a busy machine.
const SILENCE: f64 = 10.0;

/// One container. Times are the machine's uptime, which all nodes share.
#[derive(Debug, Clone, Default)]
pub(super) struct Life {
    pub(super) pod: String,
    /// The MiB of each, as its first look showed them.
    pub(super) cards: BTreeMap<String, u64>,
    /// Its MIG instances. It then counts as having 1 MiB of their card.
    instances: Vec<String>,
    /// How many cards' device nodes it could open.
    opened: usize,
    pub(super) first: f64,
    last: f64,
    /// The first look that was unlike the first.
    change: Option<String>,
    ended_by_reboot: bool,
}

pub(super) fn now() -> Result<f64> {
    Ok(fs::read_to_string("/proc/uptime")?.split(' ').next().context("no uptime")?.parse()?)
}

/// Of the GPU containers that have started.
pub(super) fn count(cluster: &Cluster) -> Result<usize> {
    let listed = NODES
        .iter()
        .filter_map(|node| fs::read_dir(cluster.dir().join(node).join(&FOLDER[1..])).ok());
    Ok(listed
        .flatten()
        .flatten()
        .filter(|file| !file.file_name().to_string_lossy().starts_with("plain"))
        .count())
}

pub(super) fn lives(cluster: &Cluster) -> Result<Vec<Life>> {
    let mut lives = Vec::new();
    for disk in NODES.map(|node| cluster.dir().join(node)) {
        let reboots = fs::read_to_string(disk.join(&REBOOTS[1..])).unwrap_or_default();
        let reboots =
            Vec::from_iter(reboots.lines().filter_map(|line| line.split(' ').next()?.parse().ok()));
        for file in fs::read_dir(disk.join(&FOLDER[1..])).into_iter().flatten().flatten() {
            let name = file.file_name().to_string_lossy().into_owned();
            lives.extend(Life::parse(
                name.split('_').next().unwrap_or_default(),
                &fs::read_to_string(file.path())?,
                &reboots,
            ));
        }
    }
    Ok(lives)
}

/// How many containers of each kind of pod have run.
pub(super) fn by_kind(lives: &[Life]) -> [(&str, usize); KINDS.len()] {
    KINDS.map(|(kind, ..)| (kind, lives.iter().filter(|life| life.pod.starts_with(kind)).count()))
}

impl Life {
    fn parse(pod: &str, log: &str, reboots: &[f64]) -> Option<Self> {
        let looks = Vec::from_iter(log.lines().filter_map(|line| line.split_once(' ')));
        let ((first, seen), (last, _)) = (looks.first()?, looks.last()?);
        let (first, last, words) =
            (first.parse().ok()?, last.parse().ok()?, Vec::from_iter(seen.split_whitespace()));
        let (instances, words): (Vec<_>, Vec<_>) =
            words.into_iter().partition(|word| word.starts_with("MIG-"));
        let most = match instances.is_empty() {
            // A replica has no cap. It counts as its part, so that one too many oversells the card.
            true if pod.starts_with(SLICED) => SELLABLE_MIB / SLICES,
            true => SELLABLE_MIB,
            false => 1,
        };
        let cards = words
            .get(1..)?
            .as_chunks()
            .0
            .iter()
            .map(|[card, mib]| ((*card).into(), mib.parse().unwrap_or(0).min(most)));
        Some(Self {
            pod: pod.into(),
            cards: cards.collect(),
            instances: instances.into_iter().map(Into::into).collect(),
            opened: words[0].parse().ok()?,
            first,
            last,
            change: looks
                .iter()
                .find(|(_, later)| later != seen)
                .map(|(at, later)| format!("{at}: {later}")),
            ended_by_reboot: reboots.iter().any(|at| (at - last).abs() < SILENCE),
        })
    }

    fn asked_milli(&self) -> u64 {
        KINDS.iter().find(|(kind, ..)| self.pod.starts_with(kind)).map_or(0, |kind| kind.2)
    }

    pub(super) fn is_alive(&self, now: f64) -> bool {
        now - self.last < SILENCE
    }

    /// Whether it began with a start at that time, and lived no longer than containerd takes to come back.
    pub(super) fn ended_with_start(&self, at: f64) -> bool {
        (at..at + 3.0 * SILENCE).contains(&self.first) && self.last - self.first < 2.0 * SILENCE
    }

    /// Whether it has just what it asked for.
    pub(super) fn is_served(&self) -> bool {
        let (milli, count) = (self.asked_milli(), self.cards.len());
        let is_its_size = |mib: &u64| mib.abs_diff(SELLABLE_MIB * milli.min(1000) / 1000) <= 1;
        count as u64 == milli.div_ceil(1000)
            && self.opened == count
            && if [MIG, LAYOUT].iter().any(|kind| self.pod.starts_with(kind)) {
                self.instances.len() == 1
            } else {
                self.cards.values().all(is_its_size)
            }
    }
}

/// No container that has just looked sees another card than the ledger has for its pod.
pub(super) fn hold_to(grants: &BTreeSet<(String, String)>, lives: &[Life], now: f64) -> Result<()> {
    let is_listed = |life: &&Life| grants.iter().any(|(pod, _)| *pod == life.pod);
    for life in lives.iter().filter(|life| life.is_alive(now + SILENCE / 2.0)).filter(is_listed) {
        let is_granted = |card: &String| grants.contains(&(life.pod.clone(), card.clone()));
        ensure!(life.cards.keys().all(is_granted), "{life:?} was not so granted: {grants:?}");
    }
    Ok(())
}

/// Every container has started with just what it asked for, and has kept it.
pub(super) fn all_served(lives: &[Life]) -> Result<()> {
    for life in lives {
        ensure!(life.is_served(), "a container had other cards than it asked for: {life:?}");
        ensure!(life.change.is_none(), "a running container's cards changed: {life:?}");
    }
    Ok(())
}

/// The containers that have ended with no delete and no reboot.
pub(super) fn stopped<'a>(lives: &'a [Life], deleted: &BTreeMap<String, f64>) -> Vec<&'a Life> {
    let now = lives.iter().map(|life| life.last).fold(0.0, f64::max);
    let had_to_end = |life: &Life| {
        life.ended_by_reboot || deleted.get(&life.pod).is_some_and(|&at| life.is_alive(at))
    };
    lives.iter().filter(|life| !life.is_alive(now) && !had_to_end(life)).collect()
}

pub(super) fn judge(lives: &[Life]) -> Result<()> {
    all_served(lives)?;
    for life in lives {
        for card in life.cards.keys() {
            let beside = lives.iter().filter(|other| {
                other.cards.contains_key(card) && (other.first..=other.last).contains(&life.first)
            });
            let beside = Vec::from_iter(beside);
            let alike = beside
                .iter()
                .filter(|other| !life.instances.is_empty() && other.instances == life.instances);
            ensure!(alike.count() <= 1, "an instance was oversold: {beside:?}");
            ensure!(
                beside.iter().map(|other| other.cards[card]).sum::<u64>() <= SELLABLE_MIB,
                "{card} was oversold: {beside:?}"
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_oversold_replica_or_instance_is_caught() {
        let holders = |count, pod, look| {
            let life = Life::parse(pod, &format!("1 1 GPU-0 81559 {look}"), &[]).unwrap();
            judge(&vec![life; count]).map_err(|error| error.to_string().contains("oversold"))
        };
        assert_eq!([2, 3].map(|count| holders(count, "sliced-a", "")), [Ok(()), Err(true)]);
        assert_eq!([1, 2].map(|count| holders(count, "layout-a", "MIG-0")), [Ok(()), Err(true)]);
    }

    #[test]
    fn each_broken_promise_is_caught() {
        let half = ("half-a", "1 1 GPU-0 7456\n130 1 GPU-0 7456");
        for (other, verdict) in [
            (("half-b", "2 1 GPU-0 7456\n130 1 GPU-0 7456"), "Ok(()), stopped: 0"),
            (("one-b", "2 1 GPU-0 15360\n130 1 GPU-0 15360"), "oversold"),
            (("layout-b", "2 1 GPU-1 81559\n130 1 GPU-1 81559"), "other cards"),
            (("plain-b", "90 1 "), "other cards"),
            (("one-b", "2 1 GPU-1 15360\n130 0 "), "cards changed"),
            (("one-b", "2 1 GPU-1 15360"), "stopped: 1"),
            (("half-b", "2 0 \n130 0 "), "other cards"),
            (("half-b", "2 1 GPU-1 15360\n130 1 GPU-1 15360"), "other cards"),
        ] {
            let lives = [half, other].map(|(pod, log)| Life::parse(pod, log, &[]).unwrap());
            let outcome = format!(
                "{:?}, stopped: {}",
                judge(&lives),
                stopped(&lives, &[("one-b".into(), 60.0)].into()).len()
            );
            assert!(outcome.contains(verdict), "{outcome}");
        }
        let lives = [Life::parse(half.0, half.1, &[]).unwrap()];
        let holds = |card: &str| hold_to(&[(half.0.into(), card.into())].into(), &lives, 131.0);
        assert!(holds("GPU-0").is_ok() && holds("GPU-1").is_err());
    }
}
