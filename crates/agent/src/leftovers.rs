//! Holds a new container back while a deleted pod's processes still have its card's memory.

use std::time::Duration;

use gpuyard_core::{
    container::cgroup::Membership,
    model::{cause::Finding, gpu::Gpu},
};
use gpuyard_host::{Root, worker::WorkerPool};
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep, timeout},
};

use crate::{owners::Owners, state::Shared};

/// A driver that is slower than this holds no container up.
const DEADLINE: Duration = Duration::from_millis(300);
const POLL: Duration = Duration::from_millis(100);

/// Waits for the cards that `is_wanted` picks, and says what is in the way if it is still there at `until`.
pub(crate) async fn wait(
    root: &Root,
    pool: &WorkerPool,
    shared: &Shared,
    is_wanted: impl Fn(&Gpu) -> bool,
    until: Instant,
) -> Result<(), Finding> {
    let gpus = shared.read(|state| {
        let answers = |gpu: &&Gpu| !state.checkpoint.health.hung.contains(&gpu.uuid);
        Vec::from_iter(state.gpus().iter().filter(|gpu| is_wanted(gpu)).filter(answers).cloned())
    });
    loop {
        let (root, mut nvml, gpus) = (root.clone(), pool.connect(DEADLINE), gpus.clone());
        let look = move |gpu: Gpu| {
            let (listed, mut owners) =
                (nvml.processes(&gpu.uuid).unwrap_or_default(), Owners::default());
            let owned =
                listed.iter().map(|it| (owners.membership(&root, it.pid).clone(), it.bytes));
            (gpu, Vec::<(Membership, u64)>::from_iter(owned))
        };
        let looks = spawn_blocking(move || Vec::from_iter(gpus.into_iter().map(look)));
        let Ok(Ok(looks)) = timeout(DEADLINE, looks).await else { return Ok(()) };
        match shared
            .read(|state| looks.iter().find_map(|(gpu, processes)| state.leftovers(gpu, processes)))
        {
            None => return Ok(()),
            Some(finding) if Instant::now() + POLL > until => return Err(finding),
            Some(_) => sleep(POLL).await,
        }
    }
}
