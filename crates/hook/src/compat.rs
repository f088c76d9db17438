//! Whether an image's cuda-compat is to take the place of the host's libcuda.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
};

pub const FOLDER: &str = "/usr/local/cuda/compat";

const PT_NOTE: u32 = 4;
const PROGRAM_HEADER_BYTES: usize = 56;
/// The note that we look for has about a hundred.
const MAX_NOTE_BYTES: u64 = 4096;

/// `host` is the kernel module's version.
pub fn suits(folder: &Path, host: &str) -> bool {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let files = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
    let libraries = Vec::from_iter(files.filter_map(|file| {
        Some((version(file.file_name().to_str()?.strip_prefix("libcuda.so.")?)?, file.path()))
    }));
    match (&libraries[..], version(host)) {
        ([(own, path)], Some(host)) => is_usable(own, supported_branches(path).as_deref(), &host),
        _ => false,
    }
}

/// Nothing for a mere SONAME's number.
fn version(text: &str) -> Option<Vec<u32>> {
    text.split('.')
        .map(|part| part.parse().ok())
        .collect::<Option<Vec<_>>>()
        .filter(|parts| parts.len() > 1)
}

/// A library that does not list its branches is trusted on every earlier one.
fn is_usable(own: &[u32], branches: Option<&[u32]>, host: &[u32]) -> bool {
    match branches {
        Some(branches) => own > host && branches.contains(&host[0]),
        None => own[0] > host[0],
    }
}

/// The driver branches that the library's ELF note `.note.cuda.fwd_compatibility` lists.
fn supported_branches(library: &Path) -> Option<Vec<u32>> {
    let file = File::open(library).ok()?;
    let read = |offset: u64, length: u64| {
        let mut bytes = vec![0; length as usize];
        file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
    };
    let number = |bytes: &[u8]| bytes.iter().rfold(0, |high, &low| high << 8 | u64::from(low));
    let header = read(0, 64)?;
    let table =
        read(number(&header[32..40]), number(&header[56..58]) * PROGRAM_HEADER_BYTES as u64)?;
    let notes =
        table.chunks(PROGRAM_HEADER_BYTES).filter(|segment| segment[..4] == PT_NOTE.to_le_bytes());
    notes
        .filter_map(|segment| {
            read(number(&segment[8..16]), number(&segment[32..40]).min(MAX_NOTE_BYTES))
        })
        .find_map(|note| branches_in(&String::from_utf8_lossy(&note)))
}

/// The note's text is JSON, such as `{"format":1,"driver":[535,550],…}`.
fn branches_in(note: &str) -> Option<Vec<u32>> {
    let after_key = note.split_once("NVIDIA Corporation")?.1.split_once(r#""driver""#)?.1;
    let list = after_key.split_once('[')?.1.split_once(']')?.0;
    Some(list.split(',').filter_map(|branch| branch.trim().parse().ok()).collect())
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_library_is_used_only_if_it_is_newer_and_knows_the_branch() {
        let host = [570, 124, 6];
        for (own, branches, expected) in [
            ([575, 57, 8], Some(&[535, 570][..]), true),
            ([570, 133, 7], Some(&[570]), true),
            ([570, 124, 6], Some(&[570]), false),
            ([565, 200, 0], Some(&[570]), false),
            ([595, 45, 4], Some(&[535, 580]), false),
            ([575, 1, 0], None, true),
            ([570, 133, 7], None, false),
        ] {
            assert_eq!(is_usable(&own, branches, &host), expected, "{own:?} {branches:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_list_is_found_among_other_notes(before: String, branches: Vec<u32>, after: String) {
            let note = format!(r#"{before}NVIDIA Corporation{{"driver": {branches:?}, "device": [1]}}{after}"#);
            prop_assert_eq!(branches_in(&note), Some(branches));
        }
    }
}
