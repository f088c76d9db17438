//! Keeps one folder that holds the current driver under names free of its version.
//!
//! Containers have it and its subfolders mounted, so those stay and their entries change one by one.
//! No entry is a bind mount: a read-only mount of the folder would leave it writable, and replacing it
//! would leave running containers an empty file.

use std::{
    cell::LazyCell,
    collections::BTreeMap,
    fs::{self, File, Metadata, Permissions},
    io::{self, Read},
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, Result};
use gpuyard_core::{
    container::{
        capability::Capabilities,
        edits::{Edits, link_plan},
    },
    driver::{
        files::{self, Driver, Role, Staged},
        overlay,
    },
};
use rustix::fs::{CWD, Mode, OFlags, RenameFlags, open, renameat_with};
use tempfile::TempDir;

use crate::{Root, selinux};

/// Makes `folder`, a resolved path of the host, hold the driver. Leaves alone what is right already.
pub fn stage(root: &Root, driver: &Driver, folder: &Path) -> Result<()> {
    fill(root, driver, folder, &driver.staging_plan())
}

/// Works as [`stage`], for containers that have the driver's files from where they are installed.
pub fn link(root: &Root, driver: &Driver, wanted: Capabilities, folder: &Path) -> Result<()> {
    fill(root, driver, folder, &link_plan(driver, wanted))
}

/// Writes what the edits mount and no plan holds.
pub fn complete(root: &Root, edits: &Edits) -> Result<()> {
    let Some((path, text)) = &edits.egl_profile else { return Ok(()) };
    place(root, &Staged::Text(text.clone()), path, |_| None)
        .with_context(|| format!("cannot write {}", path.display()))?;
    selinux::label(root, &path.with_file_name(""));
    Ok(())
}

fn fill(
    root: &Root,
    driver: &Driver,
    folder: &Path,
    plan: &BTreeMap<PathBuf, Staged>,
) -> Result<()> {
    for always in [files::STAGED_LIBRARIES, files::STAGED_PROGRAMS, files::STAGED_FIRMWARE] {
        make_folder(&root.unresolved(&folder.join(always)))
            .with_context(|| format!("cannot make {}", folder.display()))?;
    }
    let layers = LazyCell::new(|| {
        overlay::layers(&root.read("/proc/1/mountinfo").unwrap_or_default(), &driver.root)
    });
    let behind = |file: &Path| behind(root, &layers, &driver.root, file);
    for (name, staged) in plan {
        let path = folder.join(name);
        place(root, staged, &path, behind)
            .with_context(|| format!("cannot stage {}", path.display()))?;
    }
    selinux::label(root, folder);
    prune(root, folder, Path::new(""), plan)
        .with_context(|| format!("cannot tidy {}", folder.display()))
}

/// A private folder of links to the driver's libraries, for a command that changes nothing.
pub fn borrow_libraries(root: &Root, driver: &Driver) -> Result<TempDir> {
    let folder = tempfile::tempdir()
        .context("cannot make a temporary folder; set TMPDIR to a writable one")?;
    for file in &driver.files {
        if let Role::Library { soname } = &file.role {
            symlink(root.unresolved(&file.path), folder.path().join(soname))?;
        }
    }
    Ok(folder)
}

fn place(
    root: &Root,
    staged: &Staged,
    path: &Path,
    behind: impl Fn(&Path) -> Option<PathBuf>,
) -> io::Result<()> {
    let local = root.unresolved(path);
    let current = fs::symlink_metadata(&local);
    let draft = local.with_file_name(".new");
    let is_right = match staged {
        Staged::Link(target) => fs::read_link(&local).is_ok_and(|link| link == Path::new(target)),
        Staged::File(source) => {
            let source = fs::metadata(root.unresolved(source))?;
            current.as_ref().is_ok_and(|current| is_same(&source, current))
        }
        Staged::Text(text) => holds(&local, text.as_bytes()),
        Staged::Hook => holds(&local, gpuyard_hook::PROGRAM),
    };
    if is_right {
        return Ok(());
    }
    make_folder(local.parent().unwrap_or(&local))?;
    // A new link is whole at once, and the shim makes dozens for each container.
    if let (Staged::Link(target), Err(_)) = (staged, &current) {
        return symlink(target, &local);
    }
    _ = fs::remove_file(&draft);
    // containerd makes a folder of a mount source that it finds missing.
    if current.is_ok_and(|current| current.is_dir()) {
        fs::remove_dir_all(&local)?;
    }

    match staged {
        Staged::Link(target) => symlink(target, &draft)?,
        Staged::Text(text) => write(&draft, text.as_bytes(), 0o644)?,
        Staged::Hook => write(&draft, gpuyard_hook::PROGRAM, 0o755)?,
        // The libraries are 700 MB, so they are copied only from another mount.
        Staged::File(source) => {
            let from = root.unresolved(source);
            let link = |file: &Path| fs::hard_link(file, &draft).is_ok();
            if !link(&from) && !behind(source).is_some_and(|file| link(&file)) {
                copy(&from, &draft)?;
            }
        }
    }
    replace(&draft, &local)
}

/// Compares in pieces, since after one large block glibc's allocator keeps megabytes that it would have given back.
pub(crate) fn holds(path: &Path, bytes: &[u8]) -> bool {
    let (Ok(mut file), mut piece) = (File::open(path), [0; 16 << 10]) else { return false };
    file.metadata().is_ok_and(|file| file.len() == bytes.len() as u64)
        && bytes.chunks(piece.len()).all(|own| {
            let piece = &mut piece[..own.len()];
            file.read_exact(piece).is_ok() && piece == own
        })
}

/// Modes are set outright, since every user of a container must get in, whatever our umask.
fn make_folder(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    path.parent().map_or(Ok(()), make_folder)?;
    fs::create_dir_all(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}

fn write(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    fs::write(path, bytes)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// Waits for the disk: a power cut could keep the size and time that `is_same` trusts, and lose the data.
pub(crate) fn copy(from: &Path, to: &Path) -> io::Result<()> {
    fs::copy(from, to)?;
    let copy = File::open(to)?;
    copy.set_modified(fs::metadata(from)?.modified()?)?;
    copy.sync_all()
}

/// Works as a rename, which on ext4 would wait for the new file to be written out and the old one freed.
fn replace(draft: &Path, local: &Path) -> io::Result<()> {
    if renameat_with(CWD, draft, CWD, local, RenameFlags::EXCHANGE).is_err() {
        return fs::rename(draft, local);
    }
    let old = open(draft, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty());
    fs::remove_file(draft)?;
    _ = thread::Builder::new().spawn(|| drop(old));
    Ok(())
}

/// The file on disk that a driver container's overlay shows as `file`, since no link leads out of an overlay.
fn behind(root: &Root, layers: &[PathBuf], overlay: &Path, file: &Path) -> Option<PathBuf> {
    let within = file.strip_prefix(overlay).ok()?;
    let shown = fs::metadata(root.unresolved(file)).ok()?;
    let (path, found) = layers.iter().find_map(|layer| {
        let path = root.local(layer).join(within);
        fs::symlink_metadata(&path).ok().map(|found| (path, found))
    })?;
    // With `metacopy`, a layer can hold a file's size and times, and none of its data.
    (is_same(&shown, &found) && shown.blocks() == found.blocks()).then_some(path)
}

/// True for a hard link and a finished copy alike.
pub(crate) fn is_same(source: &Metadata, staged: &Metadata) -> bool {
    let stamp = |file: &Metadata| (file.is_file(), file.len(), file.mtime(), file.mtime_nsec());
    stamp(source) == stamp(staged)
}

fn prune(
    root: &Root,
    folder: &Path,
    within: &Path,
    plan: &BTreeMap<PathBuf, Staged>,
) -> io::Result<()> {
    for entry in fs::read_dir(root.unresolved(&folder.join(within)))? {
        let entry = entry?;
        let name = within.join(entry.file_name());
        if name == *files::STAGED_PROFILES {
            continue;
        }
        if entry.file_type()?.is_dir() {
            prune(root, folder, &name, plan)?;
            if within != Path::new("") {
                // Succeeds only once it is empty.
                _ = fs::remove_dir(entry.path());
            }
        } else if !plan.contains_key(&name) {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}
