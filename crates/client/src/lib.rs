//! What `status`, `top`, `ui`, `why`, `doctor` and `card` ask of a cluster, with the caller's kubeconfig.

pub mod card;
pub mod control_plane;
pub mod live;
pub mod overview;
pub mod why;

mod target;

use anyhow::Result;

pub use self::target::Target;

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}
