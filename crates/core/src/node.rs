//! What one node offers, and what its agent does next.
//!
//! The agent's tasks write what they see into [`state::NodeState`], and act on its [`plan::Plan`].

pub mod advertise;
pub mod checkpoint;
pub mod checks;
pub mod labels;
pub mod layout;
pub mod redact;
pub mod resources;
pub mod slice;
pub mod sockets;
pub mod state;
pub mod status;
