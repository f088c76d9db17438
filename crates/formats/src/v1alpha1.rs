//! The fields of the CRDs. Their comments are the descriptions that `kubectl explain` shows.

mod allocation;
mod health;
mod mig;
mod node;
mod policy;

pub use self::{allocation::*, health::*, mig::*, node::*, policy::*};

/// Gives each `u32` of a schema its maximum. The API server knows no such format, and would store a larger number.
pub fn bound_integers(schema: &mut schemars::Schema) {
    if schema.get("format").is_some_and(|format| format == "uint32") {
        schema.ensure_object().entry("maximum").or_insert(u32::MAX.into());
    }
    schemars::transform::transform_subschemas(&mut bound_integers, schema);
}
