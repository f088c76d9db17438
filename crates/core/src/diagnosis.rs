//! Names the cause of a failure, for `doctor`, `explain` and `why`.

pub mod doctor;
pub mod explain;
pub mod module;
pub mod why;
