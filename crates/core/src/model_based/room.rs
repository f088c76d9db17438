//! Preemption and moves, planned on a picture that lags, and carried out a victim at a time.

use std::sync::Arc;

use super::{NODES, World, control_plane::ApiPod, node_name};
use crate::{
    fixtures::pod_request,
    scheduling::room::{
        picture::Means,
        plans::{Reason, State},
    },
};

impl World {
    fn seconds(&self) -> i64 {
        (self.now - self.began).as_secs() as i64
    }

    pub(super) fn advance_plans(&mut self) {
        let now = self.seconds();
        self.api.plans.advance(&self.controller.scheduler, now);
        self.controller.scheduler.set_holds(self.api.plans.holds());
    }

    pub(super) fn plan(&mut self, means: &Means) -> Option<()> {
        self.advance_plans();
        let (now, plans, scheduler) =
            (self.seconds(), &mut self.api.plans, &mut self.controller.scheduler);
        (!plans.plans.iter().any(|plan| plan.is_evicting(scheduler))).then_some(())?;
        let hosts = (0..NODES).map(|node| (node_name(node), Arc::default())).collect();
        let plan = scheduler.picture(hosts, now).plans(plans, means, 1).pop()?;
        plans.plans.push(plan);
        plans.start(scheduler, now);
        scheduler.set_holds(plans.holds());
        Some(())
    }

    pub(super) fn evict(&mut self) -> Option<()> {
        let find = |uid: &_| self.api.gpu_pods().find(|pod| pod.request.uid == *uid);
        let mut open = self.api.plans.plans.iter().filter(|plan| plan.state == State::Open);
        let (plan, victim) = open.find_map(|plan| {
            Some((plan, plan.victims.iter().find_map(|it| find(&it.pod.uid))?.clone()))
        })?;
        let waiter =
            plan.pod.as_ref().and_then(|pod| find(&pod.uid)).map_or(i32::MAX, |pod| pod.priority);
        match plan.reason {
            Reason::Move => {
                assert!(victim.owner.is_some() && !victim.is_foreign && victim.priority <= waiter)
            }
            _ => assert!(victim.priority < waiter),
        }
        self.end(&victim.request.uid);
        if victim.owner.is_some() {
            let request = pod_request(&self.next_name(), victim.request.resources.clone());
            self.api.put(ApiPod { request, node: None, ..victim });
        }
        Some(())
    }
}
