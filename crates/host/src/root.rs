//! A machine's file system, seen from a container or from outside.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{StatVfsMountFlags, statvfs};

/// No text file that we read comes near this.
const MAX_TEXT_BYTES: u64 = 16 << 20;
/// The kernel's own limit.
const MAX_SYMLINKS: u32 = 40;

/// Methods take the machine's own absolute paths, and its symlinks never lead outside it.
#[derive(Debug, Clone)]
pub struct Root(PathBuf);

impl Root {
    pub fn open(dir: &Path) -> Result<Self> {
        let open = || fs::read_dir(dir).and_then(|_| dir.canonicalize());
        open()
            .map(Self)
            .with_context(|| format!("cannot use {} as the machine's root", dir.display()))
    }

    pub fn this_machine() -> Self {
        Self("/".into())
    }

    pub fn is_this_machine(&self) -> bool {
        self.0 == Path::new("/")
    }

    /// This is also true in a container that has the host's PIDs and its root mounted here.
    pub fn is_running_machine(&self) -> bool {
        let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
        self.is_this_machine() || identity(&self.0) == identity("/proc/1/root".as_ref())
    }

    /// A root within this one, such as a driver container's.
    pub fn nested(&self, path: &Path) -> Self {
        Self(self.local(path))
    }

    /// The machine's path with no symlink left in it. It need not exist.
    pub fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        self.resolve_in("/".into(), path.as_ref())
    }

    /// Works as [`Self::resolve`], from a folder that is resolved already.
    pub(crate) fn resolve_in(&self, mut folder: PathBuf, path: &Path) -> PathBuf {
        self.walk(path, &mut folder, &mut 0);
        folder
    }

    fn walk(&self, path: &Path, resolved: &mut PathBuf, followed: &mut u32) {
        for component in path.components() {
            match component {
                Component::RootDir => *resolved = "/".into(),
                Component::ParentDir => _ = resolved.pop(),
                Component::CurDir | Component::Prefix(_) => {}
                Component::Normal(name) => {
                    resolved.push(name);
                    let Ok(target) = fs::read_link(self.unresolved(resolved)) else { continue };
                    *followed += 1;
                    if *followed > MAX_SYMLINKS {
                        // A name that nothing can open; the link itself might lead outside.
                        resolved.set_file_name("\0");
                        return;
                    }
                    resolved.pop();
                    self.walk(&target, resolved, followed);
                }
            }
        }
    }

    /// Where this process finds the machine's `path`.
    pub fn local(&self, path: impl AsRef<Path>) -> PathBuf {
        self.unresolved(&self.resolve(path))
    }

    /// Works as [`Self::local`], for a path that is resolved already.
    pub fn unresolved(&self, path: &Path) -> PathBuf {
        self.0.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// Works as [`Self::local`], for a call that follows symlinks. On this machine the kernel does that in one step.
    fn followed(&self, path: impl AsRef<Path>) -> PathBuf {
        if self.is_this_machine() { self.unresolved(path.as_ref()) } else { self.local(path) }
    }

    /// The machine's own name for a path that was given either so, or as this process finds it.
    pub fn own_path(&self, path: &Path) -> PathBuf {
        Path::new("/").join(path.strip_prefix(&self.0).unwrap_or(path))
    }

    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        self.followed(path).exists()
    }

    pub fn is_noexec(&self, path: &Path) -> bool {
        statvfs(self.local(path))
            .is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NOEXEC))
    }

    /// A pipe would hang its reader, and a device would be lost if it were replaced.
    fn ensure_regular(&self, path: &Path) -> Result<()> {
        let is_regular = fs::metadata(self.local(path)).ok().is_none_or(|found| found.is_file());
        ensure!(is_regular, "{} is not a regular file; name one that is", path.display());
        Ok(())
    }

    pub fn read(&self, path: impl AsRef<Path>) -> io::Result<String> {
        let mut text = String::new();
        File::open(self.followed(path))?.take(MAX_TEXT_BYTES + 1).read_to_string(&mut text)?;
        if text.len() as u64 > MAX_TEXT_BYTES {
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, "it is larger than 16 MiB"));
        }
        Ok(text)
    }

    /// Nothing for a file that does not exist.
    pub fn read_if_there(&self, path: &Path) -> Result<Option<String>> {
        self.ensure_regular(path)?;
        match self.read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                bail!("{} is not UTF-8; save it so", path.display())
            }
            read => read.map(Some).with_context(|| format!("cannot read {}", path.display())),
        }
    }

    /// The names in a folder, sorted; none if it cannot be read.
    pub fn list(&self, folder: impl AsRef<Path>) -> Vec<String> {
        self.list_where(folder, |_| true)
    }

    pub fn list_where(&self, folder: impl AsRef<Path>, keep: impl Fn(&str) -> bool) -> Vec<String> {
        let entries = fs::read_dir(self.followed(folder)).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        let mut names: Vec<_> = names.filter(|name| keep(name)).collect();
        names.sort();
        names
    }

    /// The paths that match a pattern with at most one `*`, in its last part.
    pub fn glob(&self, pattern: impl AsRef<Path>) -> Vec<PathBuf> {
        let pattern = pattern.as_ref();
        let halves = pattern.file_name().and_then(|name| name.to_str()?.split_once('*'));
        let (Some(folder), Some((head, tail))) = (pattern.parent(), halves) else {
            return Vec::from_iter(self.exists(pattern).then(|| pattern.to_owned()));
        };
        let matches = |name: &str| name.strip_prefix(head).is_some_and(|rest| rest.ends_with(tail));
        self.list_where(folder, matches).iter().map(|name| folder.join(name)).collect()
    }

    /// Replaces a file in one step, keeping its owner and mode.
    pub fn write(&self, path: impl AsRef<Path>, contents: &str) -> Result<()> {
        self.write_with_mode(path, contents.as_bytes(), 0o644)
    }

    /// `mode` is for a file that is new.
    pub fn write_with_mode(
        &self,
        path: impl AsRef<Path>,
        contents: &[u8],
        mode: u32,
    ) -> Result<()> {
        self.ensure_regular(path.as_ref())?;
        let local = self.local(&path);
        let write = || {
            let folder = local.parent().unwrap_or(&self.0);
            fs::create_dir_all(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(contents)?;
            let mut permissions = Permissions::from_mode(mode);
            if let Ok(old) = fs::metadata(&local) {
                fchown(&file, Some(old.uid()), Some(old.gid()))?;
                permissions = old.permissions();
            }
            file.as_file().set_permissions(permissions)?;
            file.as_file().sync_all()?;
            file.persist(&local)?;
            File::open(folder)?.sync_all()
        };
        write().with_context(|| format!("cannot write {}", path.as_ref().display()))
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    pub(crate) fn machine(files: &[(&str, &str)]) -> (tempfile::TempDir, Root) {
        let dir = tempfile::tempdir().unwrap();
        let root = Root::open(dir.path()).unwrap();
        for (path, contents) in files {
            root.write(path, contents).unwrap();
        }
        (dir, root)
    }

    #[test]
    fn symlinks_stay_inside() {
        let (dir, root) = machine(&[("/etc/passwd", "inside")]);
        for (link, target) in
            [("absolute", "/etc"), ("climbing", "../../../../etc"), ("loop", "/loop")]
        {
            symlink(target, dir.path().join(link)).unwrap();
        }
        assert_eq!(root.read("/absolute/passwd").unwrap(), "inside");
        assert_eq!(root.read("/climbing/passwd").unwrap(), "inside");
        assert!(!root.exists("/loop") && !root.exists("/loop/passwd"));
    }

    #[test]
    fn a_replaced_file_keeps_its_mode() {
        let (_dir, root) = machine(&[("/a", "old")]);
        fs::set_permissions(root.local("/a"), Permissions::from_mode(0o600)).unwrap();
        root.write("/a", "new").unwrap();
        assert_eq!(fs::metadata(root.local("/a")).unwrap().mode() & 0o777, 0o600);
        assert_eq!((root.read("/a").unwrap(), root.list("/")), ("new".into(), vec!["a".into()]));
    }
}
