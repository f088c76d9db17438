//! Lets containers use the files that gpuyard mounts in them, on a host with SELinux.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use rustix::fs::{XattrFlags, lgetxattr, lsetxattr};

use crate::Root;

const ATTRIBUTE: &str = "security.selinux";
/// It has no categories, so it serves every container.
const CONTAINER_FILE: &[u8] = b"system_u:object_r:container_file_t:s0\0";

/// Labels a resolved path of the host, and all below it. A rootless engine may not, and labels its own folders.
pub(crate) fn label(root: &Root, path: &Path) {
    if root.unresolved("/sys/fs/selinux/enforce".as_ref()).exists() {
        label_tree(&root.unresolved(path));
    }
}

fn label_tree(path: &Path) {
    let Ok(found) = fs::symlink_metadata(path) else { return };
    // A hard link shares its label with the host's own library, which containers may use as it is.
    if found.is_file() && found.nlink() > 1 {
        return;
    }
    let mut current = [0; CONTAINER_FILE.len()];
    if lgetxattr(path, ATTRIBUTE, &mut current[..]).is_err() || current != CONTAINER_FILE {
        _ = lsetxattr(path, ATTRIBUTE, CONTAINER_FILE, XattrFlags::empty());
    }
    if found.is_dir() {
        fs::read_dir(path)
            .into_iter()
            .flatten()
            .flatten()
            .for_each(|entry| label_tree(&entry.path()));
    }
}
