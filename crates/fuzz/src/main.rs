//! Gives libFuzzer the target that `GPUYARD_FUZZ` names.
#![no_main]

use std::{env, sync::LazyLock};

static TARGET: LazyLock<fuzz::Target> = LazyLock::new(|| {
    let name = env::var("GPUYARD_FUZZ").unwrap_or_default();
    fuzz::TARGETS.iter().find(|(known, _)| *known == name).expect("GPUYARD_FUZZ names a target").1
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    TARGET(bytes);
});
