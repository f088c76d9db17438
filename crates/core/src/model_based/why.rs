//! For each pod that waits, `why` names causes whose removal lets it run.

use super::{NODES, Step, World, control_plane::Controller, node_name};
use crate::{
    diagnosis::why::{Candidate, unplaced},
    model::cause,
    request::Request,
};

impl World {
    /// Gives the number of pods that wait.
    pub(super) fn check_waiting_pods_are_explained(&mut self) -> u32 {
        while self.take(Step::Bind, 0).is_some() || self.controller.is_binding() {}
        self.settle();
        // A pod that waits on its node is yet to get what the scheduler has counted.
        let is_served = |world: &Self, node: usize| {
            let held = &world.api.statuses[&node].allocations;
            world.api.pods_on(node).all(|pod| held.iter().any(|it| pod.holds(it)))
        };
        if !(0..NODES).all(|node| is_served(self, node)) {
            return 0;
        }
        let candidate = |(&number, status): (&usize, &_)| Candidate {
            name: node_name(number),
            barrier: None,
            status: Clone::clone(status),
        };
        let nodes = Vec::from_iter(self.api.statuses.iter().map(candidate));
        let unbound = self.api.gpu_pods().filter(|pod| pod.node.is_none());
        let mut waiting = Vec::from_iter(unbound.map(|pod| pod.request.resources.clone()));
        waiting.retain(|request| !self.could_place(request));
        for request in &waiting {
            let (findings, mut world) = (unplaced(request, &nodes), self.copy());
            findings.iter().for_each(|finding| world.remove(&finding.cause));
            world.settle();
            // Such a pod must not run even on sound and empty nodes.
            let is_hopeless = findings.iter().any(|it| it.cause == cause::REQUEST_FITS_NO_NODE.id);
            assert_ne!(
                world.could_place(request),
                is_hopeless,
                "{request:?} is told of {findings:?}"
            );
        }
        waiting.len() as u32
    }

    fn copy(&self) -> Self {
        let mut api = self.api.clone();
        let controller = Controller::new(&mut api);
        Self { api, controller, nodes: self.nodes.clone(), random: self.random.clone(), ..*self }
    }

    fn could_place(&mut self, request: &Request) -> bool {
        (0..NODES).any(|node| {
            self.api.has_count_for(request, node)
                && self.controller.would_place(request, node, self.now)
        })
    }

    fn remove(&mut self, cause: &str) {
        if [cause::ALL_GPUS_IN_USE.id, cause::ROOM_ONLY_ACROSS_CARDS.id].contains(&cause) {
            while self.take(Step::EndPod, 0).is_some() {}
        } else if cause == cause::GPU_HARDWARE_INIT_FAILURE.id {
            self.nodes.iter_mut().for_each(|node| node.agent.checkpoint.health.faults.clear());
        } else {
            assert_eq!(cause, cause::REQUEST_FITS_NO_NODE.id);
            self.remove(cause::GPU_HARDWARE_INIT_FAILURE.id);
            self.remove(cause::ALL_GPUS_IN_USE.id);
        }
    }
}
