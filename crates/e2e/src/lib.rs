//! What runs the built product on the testbed: benchmarks, the soak, and the tests in `tests/`.

pub mod bench;
pub mod interface;
pub mod soak;
