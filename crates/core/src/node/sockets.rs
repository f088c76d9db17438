//! Where the kubelet and the container runtime listen, by the text of `/proc/net/unix`.
//!
//! Distributions move their folders, and some build the kubelet into a program of their own, so
//! neither a fixed path nor a process's name would find them.

use std::path::{Path, PathBuf};

pub const NRI: &str = "/run/nri/nri.sock";
/// The kubelet keeps this folder whatever its `--root-dir`, unless it is patched.
const DEVICE_PLUGINS: &str = "/var/lib/kubelet/device-plugins";
const LISTENS: &str = "00010000";

#[derive(Debug, Clone, Default, PartialEq)]
pub struct KubeletFolders {
    pub device_plugins: PathBuf,
    pub pod_resources: PathBuf,
}

#[derive(Debug)]
pub struct Listeners(Vec<PathBuf>);

impl Listeners {
    /// Any user can listen on a name of their choice, so only the folders count that `is_trusted`.
    pub fn parse(table: &str, is_trusted: impl Fn(&Path) -> bool) -> Self {
        let path = |line: &str| {
            let (fields, path) = line.split_at(line.find(" /")?);
            (fields.split_whitespace().nth(3)? == LISTENS).then(|| path[1..].into())
        };
        let is_of_use = |path: &PathBuf| {
            let folder = path.parent().unwrap_or(path);
            let is_kubelets =
                folder.ends_with("device-plugins") || folder.ends_with("pod-resources");
            (is_kubelets || is_nri(path)) && is_trusted(folder)
        };
        Self(table.lines().filter_map(path).filter(is_of_use).collect())
    }

    /// `root_dir` is the admin's word, which counts unless the kubelet listens only elsewhere.
    pub fn kubelet(&self, root_dir: &Path) -> KubeletFolders {
        // The kubelet binds one socket under a temporary name, so only the folders tell.
        let find = |name: &str| {
            let folders = self.0.iter().filter_map(|path| path.parent());
            let folders = folders.filter(|folder| folder.ends_with(name));
            folders.min_by_key(|folder| *folder != root_dir.join(name)).map(PathBuf::from)
        };
        KubeletFolders {
            device_plugins: find("device-plugins").unwrap_or(DEVICE_PLUGINS.into()),
            pod_resources: find("pod-resources").unwrap_or(root_dir.join("pod-resources")),
        }
    }

    /// The usual socket comes first. It may be another runtime's than the kubelet's.
    pub fn nri(self) -> impl Iterator<Item = PathBuf> {
        let is_other = |path: &PathBuf| {
            let is_usual = path == NRI || path == "/var/run/nri/nri.sock";
            !is_usual && is_nri(path)
        };
        [NRI.into()].into_iter().chain(self.0.into_iter().filter(is_other))
    }
}

fn is_nri(path: &Path) -> bool {
    path.to_string_lossy().ends_with("nri.sock")
}

#[cfg(test)]
mod tests {
    use super::*;

    const K0S: &str = "Num       RefCount Protocol Flags    Type St Inode Path
0000000085846bc3: 00000002 00000000 00010000 0001 01 17743 /var/lib/kubelet/device-plugins/kubelet.sock
00000000b6a8780f: 00000003 00000000 00000000 0001 03 20259 /old/pod-resources/1
000000006624a76b: 00000002 00000000 00010000 0001 01 16722 /var/lib/k0s/kubelet/pod-resources/3762621949
000000006624a76c: 00000002 00000000 00010000 0001 01 16723 /my disk/pod-resources/2
000000000ab22fca: 00000002 00000000 00010000 0001 01 16390 /var/run/nri/nri.sock
000000000ab22fcb: 00000002 00000000 00010000 0001 01 16391 /run/k0s/nri.sock
000000000ab22fcd: 00000002 00000000 00010000 0001 01 16393 /tmp/nri.sock
000000000ab22fcc: 00000002 00000000 00010000 0001 01 16392 @/abstract/nri.sock";

    fn parse(table: &str) -> Listeners {
        Listeners::parse(table, |folder| folder != "/tmp")
    }

    #[test]
    fn the_running_kubelet_is_found_whatever_the_admin_said() {
        let found = |table, said: &str| parse(table).kubelet(said.as_ref()).pod_resources;
        assert_eq!(found(K0S, "/var/lib/kubelet"), Path::new("/var/lib/k0s/kubelet/pod-resources"));
        assert_eq!(found(K0S, "/my disk"), Path::new("/my disk/pod-resources"));
        assert_eq!(found("", "/said"), Path::new("/said/pod-resources"));
    }

    #[test]
    fn each_nri_socket_is_listed_once() {
        assert!(parse(K0S).nri().eq([NRI, "/run/k0s/nri.sock"].map(PathBuf::from)));
    }
}
