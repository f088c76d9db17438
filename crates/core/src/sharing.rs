//! Holds running shares to their part of a card.

pub mod pace;
pub mod usage;
pub mod waste;
