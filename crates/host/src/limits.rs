//! The folder that holds one container to its share: the limiter, its budget, and its usage.

use std::{
    ffi::CStr,
    fs::{self, File, Permissions},
    mem::offset_of,
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use gpuyard_core::{
    container::edits::Mount,
    model::{id::Uuid, units::Mib},
};
use gpuyard_limiter::layout::{
    self, Allowance, BUDGET, Budget, FORMAT, MAX_CARDS, Refusal, USAGE, Usage, refusal_at,
};

use crate::{Root, selinux, stage};

pub const LIBRARY: &str = "limiter.so";
/// AddressSanitizer aborts unless the first library's path has its name in it, in case that library
/// takes over `malloc`. Ours does not, so its path leads through this folder. The file itself cannot
/// have that name, since a static AddressSanitizer aborts when a mapped file has.
const DETOUR: &str = "before-libasan.so";
const PRELOAD: &str = "ld.so.preload";
/// Release 0.2.0 mounts this one, with no [`DETOUR`], when it restarts a container after a rollback.
const PLAIN_PRELOAD: &str = "preload";
const IN_CONTAINER: &str = "/usr/lib/gpuyard";

/// Both files are read and written, never mapped: a container can shorten its usage file.
#[derive(Debug)]
pub struct Limits {
    budget: File,
    usage: File,
    /// Their UUIDs, in the files' order.
    cards: Vec<[u8; 16]>,
}

/// The counts are since the folder was made.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Counters {
    pub launches: u64,
    pub waited_nanos: u64,
    pub refusals: u64,
    pub contexts: u64,
}

fn file(folder: &Path, name: &CStr) -> PathBuf {
    folder.join(&*name.to_string_lossy())
}

fn uuid_bytes(uuid: &str) -> Option<[u8; 16]> {
    Some(u128::from_str_radix(&uuid.strip_prefix("GPU-")?.replace('-', ""), 16).ok()?.to_be_bytes())
}

fn allowance_at(card: usize) -> usize {
    offset_of!(Budget, cards) + card * size_of::<Allowance>()
}

/// How to name the limiter in a folder that [`prepare`] has filled, for the loader.
pub fn preload_path(folder: &Path) -> PathBuf {
    folder.join(DETOUR).join("..").join(LIBRARY)
}

/// Fills `folder` for cards with those UUIDs and MiB, and returns what the container must mount.
/// A container that restarts finds the folder as it left it.
pub fn prepare(root: &Root, folder: &Path, cards: &[(Uuid, Mib)]) -> Result<Vec<Mount>> {
    ensure!(cards.len() <= MAX_CARDS, "a container can share at most {MAX_CARDS} cards");
    if Limits::open(root, folder).is_err() {
        let mut budget = [0; size_of::<Budget>()];
        let mut put = |at: usize, bytes: &[u8]| budget[at..][..bytes.len()].copy_from_slice(bytes);
        put(offset_of!(Budget, format), &FORMAT.to_ne_bytes());
        put(offset_of!(Budget, count), &cards.len().to_ne_bytes());
        for (at, (uuid, mib)) in (0..).map(allowance_at).zip(cards) {
            put(
                at + offset_of!(Allowance, uuid),
                &uuid_bytes(uuid).with_context(|| format!("{uuid} is no card's UUID"))?,
            );
            put(at + offset_of!(Allowance, bytes), &mib.bytes().to_ne_bytes());
            put(at + offset_of!(Allowance, launches), &u64::MAX.to_ne_bytes());
        }
        root.write_with_mode(folder.join(LIBRARY), gpuyard_limiter::LIBRARY, 0o755)?;
        root.write(folder.join(PLAIN_PRELOAD), &format!("{IN_CONTAINER}/{LIBRARY}\n"))?;
        // Any user of the container must be able to write it.
        root.write_with_mode(file(folder, USAGE), &[], 0o666)?;
        File::options()
            .write(true)
            .open(root.local(file(folder, USAGE)))?
            .set_len(size_of::<Usage>() as u64)?;
        root.write_with_mode(file(folder, BUDGET), &budget, 0o644)?;
    }
    let (detour, inside) = (root.local(folder.join(DETOUR)), Path::new(IN_CONTAINER));
    fs::create_dir_all(&detour)?;
    fs::set_permissions(detour, Permissions::from_mode(0o755))?;
    if !root.exists(folder.join(PRELOAD)) {
        root.write(folder.join(PRELOAD), &format!("{}\n", preload_path(inside).display()))?;
    }
    // File by file, so that neither this process's umask nor the folder's parents matter.
    let folder = root.resolve(folder);
    selinux::label(root, &folder);
    let mounts = [
        (folder.join(DETOUR), inside.join(DETOUR), false),
        (folder.join(LIBRARY), inside.join(LIBRARY), false),
        (file(&folder, BUDGET), file(inside, BUDGET), false),
        (file(&folder, USAGE), file(inside, USAGE), true),
        (folder.join(PRELOAD), "/etc/ld.so.preload".into(), false),
    ];
    let mount = |(source, target, writable): (PathBuf, _, _)| Mount {
        noexec: !source.ends_with(LIBRARY),
        source,
        target,
        writable,
    };
    Ok(mounts.map(mount).into())
}

/// The mount by which the hook counts a container's claims. `folder` is one that [`prepare`] has filled.
pub fn claim_mark(root: &Root, folder: &Path, uid: &str) -> Mount {
    let (source, target) =
        (root.resolve(folder).join(DETOUR), Path::new(gpuyard_hook::CLAIMS).join(uid));
    Mount { source, target, writable: false, noexec: true }
}

/// Takes the limiter in `mounts` from `state_dir` instead, if it lies on a `noexec` mount. A container with
/// a user namespace cannot drop that flag, and would run with no cap.
pub fn ensure_executable(root: &Root, state_dir: &Path, mounts: &mut [Mount]) -> Result<()> {
    let is_stuck =
        |mount: &&mut Mount| mount.source.ends_with(LIBRARY) && root.is_noexec(&mount.source);
    let Some(mount) = mounts.iter_mut().find(is_stuck) else { return Ok(()) };
    mount.source = root.resolve(state_dir.join(LIBRARY));
    if !stage::holds(&root.unresolved(&mount.source), gpuyard_limiter::LIBRARY) {
        root.write_with_mode(&mount.source, gpuyard_limiter::LIBRARY, 0o755)?;
    }
    ensure!(
        !root.is_noexec(&mount.source),
        "{} is on a noexec mount; mount it without",
        state_dir.display()
    );
    selinux::label(root, &mount.source);
    Ok(())
}

impl Limits {
    pub fn open(root: &Root, folder: &Path) -> Result<Self> {
        let open =
            |name| File::options().read(true).write(true).open(root.local(file(folder, name)));
        let (budget, usage) = (open(BUDGET)?, open(USAGE)?);
        let word = |at| read(&budget, at).map(u64::from_ne_bytes);
        ensure!(word(offset_of!(Budget, format)) == Some(FORMAT), "its budget has another format");
        let count = word(offset_of!(Budget, count)).unwrap_or(0).min(MAX_CARDS as u64) as usize;
        let uuid = |card| read(&budget, allowance_at(card) + offset_of!(Allowance, uuid));
        let limits = Self { cards: (0..count).filter_map(uuid).collect(), budget, usage };
        limits.keep_size()?;
        Ok(limits)
    }

    /// Whether its folder has been deleted since it was opened.
    pub fn is_removed(&self) -> bool {
        self.budget.metadata().is_ok_and(|file| file.nlink() == 0)
    }

    /// The container could fill the node's `/run` through this file.
    pub fn keep_size(&self) -> Result<()> {
        let size = self.usage.metadata()?.len();
        let allowed = size.clamp(size_of::<Usage>() as u64, refusal_at(MAX_CARDS) as u64);
        if size != allowed {
            self.usage.set_len(allowed)?;
        }
        Ok(())
    }

    /// What the latest refused allocation asked for, and what the container held then. The limiter of
    /// release 0.2.0 does not tell.
    pub fn last_refusal(&self, uuid: &str) -> Option<(Mib, Mib)> {
        let at = refusal_at(self.number(uuid)?);
        let mib =
            |field| Some(Mib(u64::from_ne_bytes(read(&self.usage, at + field)?).div_ceil(1 << 20)));
        mib(offset_of!(Refusal, asked)).zip(mib(offset_of!(Refusal, held)))
    }

    fn number(&self, uuid: &str) -> Option<usize> {
        self.cards.iter().position(|&card| Some(card) == uuid_bytes(uuid))
    }

    pub fn counters(&self, uuid: &str) -> Option<Counters> {
        type Stored = layout::Counters;
        let bytes: [u8; size_of::<Stored>()] =
            read(&self.usage, offset_of!(Usage, cards) + self.number(uuid)? * size_of::<Stored>())?;
        let word = |at: usize| u64::from_ne_bytes(bytes.as_chunks().0[at / 8]);
        Some(Counters {
            launches: word(offset_of!(Stored, launches)),
            waited_nanos: word(offset_of!(Stored, waited_nanos)),
            refusals: word(offset_of!(Stored, refusals)),
            contexts: word(offset_of!(Stored, contexts)),
        })
    }

    /// Launches below `ceiling` may go. They wait for more only as long as `beat` keeps changing.
    pub fn set_pace(&self, uuid: &str, ceiling: u64, beat: u64) {
        const _: () = assert!(offset_of!(Allowance, beat) == offset_of!(Allowance, launches) + 8);
        if let Some(card) = self.number(uuid) {
            let at = allowance_at(card) + offset_of!(Allowance, launches);
            // The file is in memory and never grows, and without a beat work goes on.
            _ = self
                .budget
                .write_all_at([ceiling, beat].map(u64::to_ne_bytes).as_flattened(), at as u64);
        }
    }
}

fn read<const N: usize>(file: &File, at: usize) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, at as u64).ok().map(|()| bytes)
}
