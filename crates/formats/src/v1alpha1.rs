//! The fields of the CRDs. Their comments are the descriptions that `kubectl explain` shows.

mod allocation;
mod health;
mod node;
mod policy;

pub use self::{allocation::*, health::*, node::*, policy::*};
