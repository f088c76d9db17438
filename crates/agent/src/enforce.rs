//! Looks after running shares: paces their launches, and checks their memory against the driver's figures.

mod share;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

use gpuyard_core::{
    model::{allocation::Allocation, cause, gpu::Gpu, id::Uuid},
    node::state::ProcessOwner,
    sharing::pace::{Pacer, exceeds_even_split},
};
use gpuyard_host::{
    governor::{Governed, Governor, TICK},
    limits::Limits,
    worker::WorkerConnection,
};

use self::share::{Enforced, OVERRUN_AFTER, UNHELD_AFTER};
use crate::{Node, owners::Owners, shares};

const TICKS_A_CHECK: u64 = 25;
/// The deadline is within the limiter's patience, so that a card that hangs does not let the others' shares go.
const DEADLINE: Duration = Duration::from_millis(500);

struct Card {
    governor: Governor,
    shares: Vec<Enforced>,
}

struct Enforcer<'a> {
    node: &'a Node,
    nvml: WorkerConnection,
    owners: Owners,
    allocations: Option<Vec<Allocation>>,
    cards: BTreeMap<Uuid, Card>,
}

pub(crate) fn run(node: &Node) -> ! {
    let nvml = node.pool.connect(DEADLINE);
    let mut enforcer = Enforcer {
        node,
        nvml,
        owners: Owners::default(),
        allocations: None,
        cards: BTreeMap::new(),
    };
    let mut tick = 0;
    loop {
        let start = Instant::now();
        enforcer.follow_allocations();
        enforcer.pace();
        tick = (tick + 1) % TICKS_A_CHECK;
        if tick == 0 {
            enforcer.check_memory();
            enforcer.check_pacing();
            enforcer.owners.age();
        }
        sleep(TICK.saturating_sub(start.elapsed()));
    }
}

impl Enforcer<'_> {
    fn follow_allocations(&mut self) {
        let root = &self.node.config.root;
        let changed = self.node.shared.read(|state| {
            (self.allocations.as_ref() != Some(&state.checkpoint.allocations))
                .then(|| state.checkpoint.allocations.clone())
        });
        if let Some(allocations) = changed {
            let mut before = std::mem::take(&mut self.cards);
            let enforced = |allocation: &Allocation| {
                self.node.shared.read(|state| {
                    let gpu = state.gpus().iter().find(|gpu| gpu.uuid == allocation.card);
                    Enforced::new(allocation, gpu.map(Gpu::sellable).unwrap_or_default())
                })
            };
            for (card, share) in allocations.iter().filter_map(|it| Some((&it.card, enforced(it)?)))
            {
                let new = || Card { governor: Governor::new(card), shares: Vec::new() };
                let shares = &mut self.cards.entry(card.clone()).or_insert_with(new).shares;
                if let Some(same) = shares.iter_mut().find(|it| it.folder == share.folder) {
                    same.users.extend(share.users);
                    continue;
                }
                let is_known =
                    |it: &mut Enforced| it.folder == share.folder && it.memory == share.memory;
                match before
                    .get_mut(card)
                    .and_then(|card| card.shares.extract_if(.., is_known).next())
                {
                    Some(mut known) => {
                        known.users = share.users;
                        shares.push(known);
                    }
                    None => shares.push(share),
                }
            }
            for (uuid, mut card) in before {
                // A refusal may be what has ended the pod.
                card.shares.iter_mut().for_each(|ended| ended.tell_of_refusals(self.node, &uuid));
                self.cards.entry(uuid).and_modify(|new| new.governor = card.governor);
            }
            self.allocations = Some(allocations);
            self.remove_folders();
        }
        for (uuid, card) in &mut self.cards {
            for share in card.shares.iter_mut().filter(|share| share.limits.is_none()) {
                share.limits = Limits::open(root, &share.folder).ok();
                if let Some(limits) = &share.limits {
                    share.pacer = Pacer::new(
                        share.percent,
                        limits.counters(uuid).unwrap_or_default().launches,
                    )
                    .with_floor(share.floor);
                    // An earlier agent may have left a ceiling.
                    limits.set_pace(uuid, u64::MAX, 0);
                }
            }
        }
    }

    /// Removes the folders of pods that have ended. Until the API server has said which those are, none has.
    fn remove_folders(&self) {
        let root = &self.node.config.root;
        // Listed first: a folder is made only for a pod that is known already.
        let listed = root.list(shares::FOLDER);
        let living = self.node.shared.read(|state| {
            state.observed.pods.as_ref().map(|_| {
                BTreeSet::from_iter(state.pods().map(|pod_request| pod_request.uid.clone()))
            })
        });
        for uid in listed
            .iter()
            .filter(|&uid| living.as_ref().is_some_and(|living| !living.contains(uid.as_str())))
        {
            _ = fs::remove_dir_all(root.local(shares::FOLDER).join(uid));
        }
    }

    fn pace(&mut self) {
        let Self { node, nvml, owners, cards, .. } = self;
        for (_, Card { governor, shares }) in
            cards.iter_mut().filter(|(uuid, _)| answers(node, uuid))
        {
            // A card is stepped once more after its last share of time has gone, to let the others go.
            let runs_free = |share: &Enforced| {
                share.percent == 0
                    && share.pacer.ceiling() == u64::MAX
                    && !exceeds_even_split(share.floor, shares.len())
            };
            if shares.iter().all(runs_free) {
                continue;
            }
            let (names, mut governed): (Vec<_>, Vec<_>) = (shares.iter_mut())
                .filter_map(|Enforced { users, limits, pacer, .. }| {
                    Some((&*users, Governed { limits: limits.as_ref()?, pacer }))
                })
                .unzip();
            governor.step(nvml, &mut governed, |pid| {
                let membership = owners.membership(&node.config.root, pid);
                let owner = node.shared.read(|state| state.owner(membership))?;
                names.iter().position(|users| users.contains(&owner))
            });
        }
    }

    fn check_memory(&mut self) {
        let Self { node, nvml, owners, cards, .. } = self;
        for (uuid, Card { shares, .. }) in cards.iter_mut().filter(|(uuid, _)| answers(node, uuid))
        {
            let Ok(processes) = nvml.processes(uuid) else { continue };
            let counters = |share: &Enforced| {
                Some((share.owner().clone(), share.limits.as_ref()?.counters(uuid)?))
            };
            node.meters
                .change(uuid, |meter| meter.shares = shares.iter().filter_map(counters).collect());
            let mut held = BTreeMap::<ProcessOwner, (u64, Option<String>)>::new();
            for process in processes {
                let membership = owners.membership(&node.config.root, process.pid);
                if let Some(owner) = node.shared.read(|state| state.owner(membership)) {
                    held.entry(owner).or_insert((0, membership.unified_path.clone())).0 +=
                        process.bytes;
                }
            }
            for share in shares {
                let own = Vec::from_iter(share.users.iter().filter_map(|user| held.remove(user)));
                share.has_processes = !own.is_empty();
                let bytes = own.iter().map(|(bytes, _)| bytes).sum();
                let cgroup = own.into_iter().find_map(|(_, cgroup)| cgroup);
                if let Some(path) = cgroup.filter(|path| share.capped.as_ref() != Some(path)) {
                    let capped = nvml.cap_cgroup(
                        uuid,
                        &format!("/sys/fs/cgroup{path}"),
                        share.memory.bytes(),
                    );
                    _ = capped.inspect_err(|error| {
                        tracing::info!("the driver does not cap {path}: {}", error.evidence)
                    });
                    share.capped = Some(path);
                }
                share.limits.as_ref().map(Limits::keep_size);
                share.judge(node, uuid, bytes);
                share.tell_of_refusals(node, uuid);
                // A claim can be unprepared and prepared again between two looks.
                share.limits.take_if(|limits| limits.is_removed());
            }
        }
        // The controller evicts them, since no rule could keep an agent to its own node's pods.
        let evicts = node.shared.read(|state| state.checkpoint.policy.sharing.evict_overruns);
        let over = cards
            .values()
            .flat_map(|card| &card.shares)
            .filter(|share| evicts && share.checks_over >= OVERRUN_AFTER);
        let over = BTreeSet::from_iter(
            over.flat_map(|share| &share.users).map(|user| user.pod.uid.clone()),
        );
        node.shared.set(|state| &mut state.observed.overruns, over);
    }

    /// Launches go unhindered where they cannot be paced, which the pod and the node must hear of.
    fn check_pacing(&mut self) {
        let Self { node, nvml, cards, .. } = self;
        for (uuid, Card { shares, .. }) in cards.iter_mut().filter(|(uuid, _)| answers(node, uuid))
        {
            let mut capped = shares.iter_mut().filter(|share| share.percent > 0).peekable();
            let blindness = capped.peek().and_then(|_| Governor::check(nvml, uuid).err());
            capped.for_each(|share| share.judge_pacing(node, uuid, blindness.as_ref()));
        }
        let unheld = cards.values().flat_map(|card| &card.shares).filter_map(|share| {
            let (_, why) = share.unheld.as_ref().filter(|(checks, _)| *checks >= UNHELD_AFTER)?;
            Some(format!("{}/{}: {why}", share.owner().pod.namespace, share.owner().pod.name))
        });
        let evidence = match &Vec::from_iter(unheld)[..] {
            [] => None,
            [only] => Some(only.clone()),
            [first, others @ ..] => Some(format!("{first}; and likewise {} more", others.len())),
        };
        node.shared.report(&cause::COMPUTE_CAP_NOT_HELD, evidence);
    }
}

/// Waiting on a hung card would stall the others' budgets.
fn answers(node: &Node, card: &str) -> bool {
    node.shared.read(|state| !state.checkpoint.health.hung.contains(card))
}
