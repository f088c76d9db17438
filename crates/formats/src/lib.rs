//! The released shapes of what gpuyard stores. `core` has types of its own, which can change freely;
//! these may only gain optional fields, and are converted where they are read and written.

#[macro_use]
mod convert;
pub mod ledger;
pub mod v1alpha1;

pub use self::convert::Convert;
