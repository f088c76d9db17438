//! What `status`, `top`, `ui`, `why`, `doctor` and `card` ask of a cluster, with the caller's kubeconfig, and
//! what `usage` asks of Prometheus.

pub mod card;
pub mod claims;
pub mod control_plane;
pub mod defragment;
pub mod live;
pub mod overview;
mod quotas;
pub mod room;
pub mod scope;
pub mod usage;
pub mod why;

mod survey;
mod target;
mod views;

use anyhow::Result;

pub use self::target::Target;

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}
