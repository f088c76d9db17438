//! The hook's choice, on NVIDIA's real cuda-compat libraries.

use std::fs;

use gpuyard_hook::compat::suits;
use testbed::tools;

#[test]
fn the_real_library_is_chosen_by_the_branches_in_its_note() {
    let folder = tools::CUDA_COMPAT.fetch().unwrap().join("cuda-compat");
    // It is 575.57.08, and lists 535, 550, 560, 565, 570 and 575.
    for (host, expected) in [
        ("535.261.03", true),
        ("575.51.03", true),
        ("555.42.06", false),
        ("575.57.08", false),
        ("580.178.04", false),
    ] {
        assert_eq!(suits(&folder, host), expected, "{host}");
    }
}

#[test]
fn a_damaged_library_is_judged_by_its_name() {
    let real = tools::CUDA_COMPAT.fetch().unwrap().join("cuda-compat/libcuda.so.1");
    let (start, folder) = (fs::read(real).unwrap()[..1024].to_vec(), tempfile::tempdir().unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let mut bytes = start[..random.usize(1..start.len())].to_vec();
        let at = random.usize(..bytes.len());
        bytes[at] = random.u8(..);
        fs::write(folder.path().join("libcuda.so.575.57.08"), bytes).unwrap();
        assert!(suits(folder.path(), "555.42.06") && !suits(folder.path(), "575.1.0"));
    }
}
