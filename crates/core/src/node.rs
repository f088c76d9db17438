//! What one node offers, and what its agent does next.

pub mod advertise;
pub mod checkpoint;
pub mod checks;
pub mod labels;
pub mod resources;
