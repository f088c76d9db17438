//! Makes room for waiting pods. Every replica may plan, and the one whose plan gets onto the Lease evicts.

mod evict;

use std::{
    collections::HashMap,
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::Result;
use gpuyard_api::error_text;
use gpuyard_client::room;
use gpuyard_core::{
    model::{id::PodUid, policy::Policy},
    scheduling::room::{
        picture::{Means, Picture},
        plans::{Plan, Plans, State},
    },
};
use gpuyard_formats::Convert;
use k8s_openapi::{api::coordination::v1::Lease, jiff::Timestamp};
use kube::{Api, ResourceExt};
use tokio::{sync::watch, task::yield_now, time::sleep};

use crate::{
    cluster::Cluster,
    watch::{Change, follow},
};

const EVERY: Duration = Duration::from_millis(200);
/// After a search that found nothing: the least time to the next, and the most if nothing changes.
const REST: Duration = Duration::from_secs(1);
const LONG_REST: Duration = Duration::from_secs(10);
/// As long as Kubernetes keeps an event.
const RETOLD_AFTER: Duration = Duration::from_secs(3600);
const MAX_OPEN_PLANS: usize = 32;

struct Room<'a> {
    cluster: &'a Cluster,
    leases: Api<Lease>,
    rests_until: Instant,
    /// The scheduler's version and the policy at the last search that found nothing.
    searched: Option<(u64, Policy)>,
    told: HashMap<PodUid, Instant>,
}

pub(crate) async fn run(cluster: &Cluster, name: &str) -> Infallible {
    let (leases, mut missing) =
        (Api::<Lease>::default_namespaced(cluster.client.clone()), Lease::default());
    let named = format!("metadata.name={}", missing.metadata.name.insert(format!("{name}-room")));
    let (latest, mut stored) = watch::channel(None);
    let follow = follow(leases.clone(), &named, Lease::name_any, |change| {
        let lease = match change {
            Change::Set(lease) => lease,
            Change::Listed if latest.borrow().is_some() => return,
            Change::Gone(_) | Change::Listed => missing.clone(),
        };
        cluster.scheduler().set_holds(room::read(&lease).unwrap_or_default().holds());
        latest.send_replace(Some(lease));
    });
    let work = async {
        cluster.complete().await;
        _ = stored.wait_for(Option::is_some).await;
        let mut room = Room {
            cluster,
            leases,
            rests_until: Instant::now(),
            searched: None,
            told: HashMap::new(),
        };
        loop {
            let lease = stored.borrow().clone().unwrap_or_default();
            if let Err(error) = room.step(lease).await {
                tracing::warn!("cannot make room for waiting pods: {}", error_text(&*error));
                sleep(LONG_REST).await;
            }
            sleep(EVERY).await;
        }
    };
    tokio::select! {
        never = follow => never,
        never = work => never,
    }
}

impl Room<'_> {
    async fn step(&mut self, lease: Lease) -> Result<()> {
        let (cluster, stored, now) =
            (self.cluster, room::read(&lease)?, Timestamp::now().as_second());
        let mut plans = stored.clone();
        plans.advance(&*cluster.scheduler(), now);
        // A victim that still runs could be chosen twice, and a hold that has ended is still in the picture.
        let is_calm = plans == stored
            && !plans.plans.iter().any(|plan| plan.is_evicting(&*cluster.scheduler()));
        if is_calm
            && plans.plans.iter().filter(|plan| plan.state == State::Open).count() < MAX_OPEN_PLANS
        {
            plans.plans.extend(self.search(&stored, now).await?);
        }
        let started = plans.start(&*cluster.scheduler(), now);
        if plans == stored {
            return Ok(());
        }
        let Some((lease, at)) = room::write(&self.leases, lease, &plans).await?.zip(started) else {
            return Ok(());
        };
        // The replica that schedules must hear of the holds before any room comes free.
        sleep(EVERY).await;
        if let Err(error) = evict::carry_out(cluster, &plans.plans[at]).await {
            tracing::info!(
                "gives up making room on {}: {}",
                plans.plans[at].node,
                error_text(&error)
            );
            plans.plans[at].close(&*cluster.scheduler());
            room::write(&self.leases, lease, &plans).await?;
        }
        Ok(())
    }

    async fn search(&mut self, past: &Plans, now: i64) -> Result<Option<Plan>> {
        let (cluster, start) = (self.cluster, Instant::now());
        let policy: Policy =
            cluster.active_policy().map(|policy| policy.spec.convert()).unwrap_or_default();
        let state = Some((cluster.scheduler().version(), policy.clone()));
        if start
            < self.rests_until + if state == self.searched { LONG_REST } else { Duration::ZERO }
        {
            return Ok(None);
        }
        let (is_wanted, preemption) = cluster.scheduler().demand();
        let Policy { scheduling, idle_pods, .. } = policy;
        let moves = if scheduling.defragment {
            (scheduling.moves_per_hour as usize).saturating_sub(past.moves_in_last_hour(now))
        } else {
            0
        };
        let mut means = Means { moves, preemption, ..Means::default() };
        if is_wanted && idle_pods.warn_after_seconds > 0 {
            means.idle = cluster.tenants().overdue(idle_pods.grace_seconds, now.unsigned_abs());
        }
        if !idle_pods.evict && !means.idle.is_empty() {
            let only_idle = Means { idle: std::mem::take(&mut means.idle), ..Means::default() };
            self.told.retain(|_, since| since.elapsed() < RETOLD_AFTER);
            for victim in
                self.plan(past, only_idle, now).await?.iter().flat_map(|plan| &plan.victims)
            {
                if self.told.insert(victim.pod.uid.clone(), start).is_none() {
                    let message =
                        "with idlePods.evict, this idle pod would now be evicted for a waiting one";
                    evict::tell(cluster, &victim.pod, &victim.from, "GpuIdleWouldEvict", message)
                        .await;
                }
            }
        }
        let has_means = means.preemption || means.moves > 0 || !means.idle.is_empty();
        let plan = if is_wanted && has_means { self.plan(past, means, now).await? } else { None };
        if plan.is_none() {
            (self.rests_until, self.searched) =
                (Instant::now() + REST.max(4 * start.elapsed()), state);
        }
        Ok(plan)
    }

    async fn plan(&self, past: &Plans, means: Means, now: i64) -> Result<Option<Plan>> {
        while self.cluster.scheduler().prepare_picture() {
            yield_now().await;
        }
        let (hosts, past) = (self.cluster.tenants().hosts.clone(), past.clone());
        let picture = self.cluster.scheduler().picture(hosts, now);
        Ok(room::plan(&self.cluster.client, picture, move |picture: &mut Picture| {
            picture.plans(&past, &means, 1)
        })
        .await?
        .pop())
    }
}
