use proptest::prelude::*;

use super::*;
use crate::fixtures::seeded;

const PASTE: &str = "[  7.1] NVRM: Xid (PCI:0000:3b:00): 13, pid=1\n[  7.2] NVRM: Xid (PCI:0000:3b:00 GPU-I:05): 48, \"DBE\"\n\
    NVRM: Xid (0000:3b:00): 13, 0003\n\tError: no <b>\"x\"</b>; RuntimeClass \"nvidia\" not found";

fn ids(text: &str) -> Vec<&'static str> {
    explain(text).causes.iter().map(|cause| cause.id).collect()
}

#[test]
fn each_example_names_its_cause_and_so_does_each_finding() {
    for cause in cause::ALL {
        let is_decisive = cause.signs.iter().any(|sign| sign.0 == Weight::Decides);
        assert!(
            cause.signs.is_empty() || ids(cause.example).contains(&cause.id),
            "{}: {:?}",
            cause.id,
            ids(cause.example)
        );
        assert!(
            !is_decisive || !explain(cause.example).decided || ids(cause.example)[0] == cause.id,
            "{}",
            cause.id
        );
        assert_eq!(ids(&cause.found("seen").to_string()), [cause.id]);
    }
}

#[test]
fn counts_xids_and_blames_the_first_grave_one() {
    let Explanation { decided, xids, .. } = explain(PASTE);
    assert_eq!((decided, ids(PASTE)), (true, vec!["uncorrectable-ecc", "runtimeclass-missing"]));
    assert!(
        xids.iter()
            .map(|xid| (xid.code, &*xid.pci, xid.count))
            .eq([(13, "0000:3b:00", 2), (48, "0000:3b:00", 1)])
    );
}

#[test]
fn a_circumstance_reorders_the_candidates_and_is_nothing_alone() {
    let error = "load library failed: libnvidia-ml.so.1: cannot open shared object file";
    assert_eq!(ids(error)[0], "driver-not-installed");
    assert_eq!(
        ids(&format!("Context: desktop-linux\n{error}"))[0],
        "docker-desktop-or-snap-cannot-see-driver"
    );
    assert_eq!(
        explain("Context: desktop-linux; too many open files; Bus error; ERROR xid 79, no gpu"),
        Explanation::default()
    );
}

#[test]
fn an_error_is_known_by_its_number_its_name_and_its_text() {
    for text in [
        "cuda driver library init failure: 802\n2026-01-01 next line",
        "CUDA_ERROR_SYSTEM_NOT_READY",
        "cuInit(0) returned 802",
        "RuntimeError: CUDA error: system not yet initialized",
    ] {
        assert_eq!(ids(text)[0], "fabric-manager-not-running", "{text}");
    }
    assert_eq!(ids("NVML error 18")[0], "driver-library-mismatch");
    assert_eq!(ids("CUDA error 2")[0], "gpu-memory-exhausted");
    assert_eq!(ids("CUDA error 209"), ["program-not-built-for-gpu"]);
    assert_eq!(ids("CUDA error 2999"), ["gpu-error-unknown"]);
}

#[test]
fn says_how_sure_it_is() {
    let sureness = |text| explain(text).causes[0].confidence;
    assert_eq!(sureness("GPU has fallen off the bus"), Confidence::Certain);
    assert_eq!(sureness("PM: suspend exit; CUDA error 999"), Confidence::Likely);
    assert_eq!(sureness("ldcache error: process /sbin/ldconfig failed"), Confidence::Possible);
}

#[test]
fn harmless_text_raises_no_alarm() {
    for text in [
        "cudaError_t status = cudaSuccess; CUBLAS_STATUS_SUCCESS; CUDA errors: 0; NVML errors: 0",
        "SELECT returned 803 rows; cudaGetDeviceCount returned 2 devices; [barracuda] out of memory",
        "Stopping NVIDIA persistence daemon...\nUnloading NVIDIA driver kernel modules...\nDone",
        "could not resize shared memory segment to 8 bytes: No space left on device",
        "NCCL INFO Init COMPLETE; nvidia: loading out-of-tree module taints kernel.",
        "Successfully pulled image registry.example/nvidia/driver:580.1-os9",
        "License Status : Licensed (Expiry: 2030-1-1); PM: suspend exit; FROM alpine",
        "NVIDIA-SMI 580.1 Driver Version: 580.1 CUDA Version: 13.0; ECC Errors: 0",
    ] {
        assert_eq!(ids(text), [""; 0], "{text}");
    }
}

#[test]
fn reads_the_same_however_it_was_pasted() {
    let quoted = |text: &str| serde_json::to_string(text).unwrap().replace('<', r"\u003c");
    let coloured = PASTE.replace(' ', " \x1b[1;31m");
    let wrapped = |text: &str| {
        String::from_iter(
            text.chars()
                .enumerate()
                .flat_map(|(at, c)| [Some(c), (at % 7 == 0).then_some('\n')])
                .flatten(),
        )
    };
    let html = PASTE.replace('"', "&quot;").replace(' ', "&nbsp;");
    for text in [
        quoted(&quoted(&quoted(&coloured))),
        wrapped(&quoted(&coloured)),
        coloured.replace('\x1b', "^["),
        html,
    ] {
        assert_eq!(explain(&text), explain(PASTE), "{text}");
    }
}

proptest! {
    #![proptest_config(seeded())]
    #[test]
    fn pieces_of_any_size_and_utf_16_change_nothing(size in 1..700_usize, noise: Vec<u8>, is_wide: bool) {
        let text = PASTE.repeat(5);
        let bytes = if is_wide { text.encode_utf16().flat_map(u16::to_be_bytes).collect() } else { text.clone().into_bytes() };
        let mut explainer = Explainer::default();
        [&noise, &b" . . "[..], &bytes].concat().chunks(size).for_each(|piece| explainer.feed(piece));
        prop_assert_eq!(explainer.finish(), explain(&text));
    }
}
