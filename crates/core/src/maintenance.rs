//! Repairs and driver rollouts, which disturb nodes under one budget.

pub mod plan;
pub mod repair;
pub mod rollout;
