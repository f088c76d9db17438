//! Finds a driver's files, wherever a distribution, a cloud or a driver container put them.

use std::{
    cell::RefCell,
    collections::HashMap,
    env::consts::ARCH,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use gpuyard_core::{
    driver::{
        files::{self, Driver, DriverFile, Role, SocketFolder},
        installer,
    },
    model::version::Version,
};

use crate::{Root, elf};

/// The host's own root comes last, since its `ld.so.conf` may list the libraries of another.
const DRIVER_ROOTS: [&str; 4] =
    [installer::ROOT, "/home/kubernetes/bin/nvidia", "/usr/local/nvidia", "/"];
const PROGRAM_FOLDERS: [&str; 5] =
    ["/usr/bin", "/bin", "/usr/sbin", "/usr/local/bin", "/usr/lib/nvidia/current"];
const SOCKET_FOLDERS: [&str; 2] = ["/run/nvidia-persistenced", "/run/nvidia-fabricmanager"];
const MPS_FOLDER: &str = "/tmp/nvidia-mps";

/// One look at every place where a driver might be.
pub struct Search<'a>(Vec<Place<'a>>);

struct Place<'a> {
    host: &'a Root,
    prefix: PathBuf,
    /// A driver container is a whole system, whose absolute symlinks mean its own root.
    system: Option<Root>,
    library_folders: Vec<PathBuf>,
    /// Folder and name of everything that might be a driver's library.
    libraries: Vec<(PathBuf, String)>,
    /// Hundreds of paths are tried in a few dozen folders, and every container's start waits for it.
    resolved_folders: RefCell<HashMap<PathBuf, Option<PathBuf>>>,
}

impl<'a> Search<'a> {
    pub fn new(host: &'a Root, chosen_root: Option<&Path>) -> Self {
        let roots = chosen_root.map_or(DRIVER_ROOTS.map(Path::new).to_vec(), |root| vec![root]);
        Self(
            roots
                .into_iter()
                .filter(|root| host.exists(root))
                .map(|root| Place::new(host, root))
                .collect(),
        )
    }

    /// The versions that have libraries on disk.
    pub fn installed_versions(&self) -> Vec<Version> {
        let names = self.0.iter().flat_map(|place| &place.libraries);
        names.filter_map(|(_, name)| files::version_in(name)).collect()
    }

    pub(crate) fn has_driver_outside(&self, prefix: &Path) -> bool {
        let mut libraries =
            self.0.iter().filter(|place| place.prefix != prefix).flat_map(|place| {
                place.libraries.iter().map(move |(folder, name)| (place.on_host(folder), name))
            });
        libraries.any(|(folder, name)| {
            files::version_in(name).is_some()
                && folder.is_some_and(|folder| !folder.starts_with(prefix))
        })
    }

    /// The first complete driver of that version, or else the first that has NVML.
    pub fn driver(&self, version: &Version) -> Option<Driver> {
        let drivers = self.0.iter().filter_map(|place| place.driver(version));
        drivers.min_by_key(|driver| driver.library(files::CUDA).is_none())
    }
}

impl<'a> Place<'a> {
    fn new(host: &'a Root, prefix: &Path) -> Self {
        let prefix = host.resolve(prefix);
        let system = host.exists(prefix.join("usr")).then(|| host.nested(&prefix));
        let mut place = Self {
            host,
            prefix,
            system,
            library_folders: Vec::new(),
            libraries: Vec::new(),
            resolved_folders: RefCell::default(),
        };
        place.library_folders = place.find_library_folders();
        for folder in &place.library_folders {
            let names = place.list_where(folder, |name| {
                name.contains(".so.") && ["nv", "cuda", "GL"].iter().any(|part| name.contains(part))
            });
            place.libraries.extend(names.into_iter().map(|name| (folder.clone(), name)));
        }
        place
    }

    /// The host's path for one of this place's, unless its folder is missing.
    fn on_host(&self, path: &Path) -> Option<PathBuf> {
        let resolved = self.resolve(path)?;
        Some(match self.system {
            Some(_) => self.prefix.join(resolved.strip_prefix("/").ok()?),
            None => resolved,
        })
    }

    fn resolve(&self, path: &Path) -> Option<PathBuf> {
        let (root, top) = self
            .system
            .as_ref()
            .map_or((self.host, &*self.prefix), |system| (system, Path::new("/")));
        let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else {
            return Some(top.into());
        };
        let known = self.resolved_folders.borrow().get(folder).cloned();
        let resolved = known.unwrap_or_else(|| {
            let resolved = self.resolve(folder).filter(|folder| root.unresolved(folder).is_dir());
            self.resolved_folders.borrow_mut().insert(folder.into(), resolved.clone());
            resolved
        });
        Some(root.resolve_in(resolved?, name.as_ref()))
    }

    fn list_where(&self, folder: &Path, keep: impl Fn(&str) -> bool) -> Vec<String> {
        self.on_host(folder).map(|folder| self.host.list_where(folder, keep)).unwrap_or_default()
    }

    fn find_library_folders(&self) -> Vec<PathBuf> {
        let multiarch = format!("/usr/lib/{ARCH}-linux-gnu");
        let mut folders = Vec::new();
        for base in
            [&multiarch, &multiarch[4..], "/usr/lib64", "/lib64", "/usr/lib", "/lib"].map(Path::new)
        {
            // Debian keeps each flavour of the driver in a folder of its own.
            let flavours = self.list_where(&base.join("nvidia"), |name| !name.contains('.'));
            folders.extend([base.to_owned(), base.join("vdpau"), base.join("nvidia")]);
            folders.extend(flavours.iter().map(|name| base.join("nvidia").join(name)));
        }
        // Talos has no `ld.so.conf.d`, and keeps the driver beside its glibc extension.
        folders.extend(["/usr/local/glibc/usr/lib", "/usr/local/glibc/lib"].map(PathBuf::from));
        if let Some(system) = &self.system {
            let configs = system.glob("/etc/ld.so.conf.d/*.conf");
            for text in configs.iter().filter_map(|path| system.read(path).ok()) {
                let listed = text.lines().filter_map(|line| line.split('#').next()).map(str::trim);
                // A toolkit's forward-compatible libcuda is not the driver's.
                let listed =
                    listed.filter(|line| line.starts_with('/') && !line.contains("/compat"));
                folders.extend(listed.map(PathBuf::from));
            }
        }
        let mut seen = Vec::new();
        folders.retain(|folder| {
            let Some(real) = self.on_host(folder) else { return false };
            let new = self.host.unresolved(&real).is_dir() && !seen.contains(&real);
            seen.push(real);
            new
        });
        folders
    }

    fn driver(&self, version: &Version) -> Option<Driver> {
        let mut files: Vec<DriverFile> = Vec::new();
        for (folder, name) in
            self.libraries.iter().filter(|(_, name)| files::is_library(name, version))
        {
            let Some(path) = self.on_host(&folder.join(name)) else { continue };
            let Some(soname) = elf::soname(&self.host.unresolved(&path)) else { continue };
            let role = Role::Library { soname };
            if files.iter().all(|file| file.role != role) {
                files.extend(self.first_file([path], role));
            }
        }
        let mut driver = Driver {
            version: version.clone(),
            root: self.prefix.clone(),
            files,
            sockets: Vec::new(),
        };
        driver.library(files::NVML)?;

        for &name in files::PROGRAMS {
            let paths = PROGRAM_FOLDERS
                .iter()
                .filter_map(|folder| self.on_host(&Path::new(folder).join(name)));
            driver.files.extend(self.first_file(paths, Role::Program { name }));
        }
        driver.files.extend(self.firmware(version));
        driver.files.extend(files::FIXED_FILES.iter().filter_map(|target| self.fixed_file(target)));
        driver.sockets = self.sockets();
        Some(driver)
    }

    fn first_file(
        &self,
        paths: impl IntoIterator<Item = PathBuf>,
        role: Role,
    ) -> Option<DriverFile> {
        let (path, file) = paths.into_iter().find_map(|path| {
            let file =
                fs::metadata(self.host.unresolved(&path)).ok().filter(fs::Metadata::is_file)?;
            Some((path, file))
        })?;
        Some(DriverFile { path, role, identity: file.ino() })
    }

    /// The firmware is sought in the kernel's own search order.
    fn firmware(&self, version: &Version) -> Vec<DriverFile> {
        let read =
            |path| self.host.read(path).map(|text| text.trim().to_owned()).unwrap_or_default();
        let (custom, kernel) = (
            read("/sys/module/firmware_class/parameters/path"),
            read("/proc/sys/kernel/osrelease"),
        );
        let usual = [
            &format!("/lib/firmware/updates/{kernel}"),
            "/lib/firmware/updates",
            &format!("/lib/firmware/{kernel}"),
            "/lib/firmware",
            "/firmware",
        ]
        .map(|base| self.on_host(format!("{base}/nvidia/{version}").as_ref()));
        let custom =
            (!custom.is_empty()).then(|| self.host.resolve(format!("{custom}/nvidia/{version}")));
        let mut folders = custom
            .into_iter()
            .chain(usual.into_iter().flatten())
            .map(|folder| self.host.glob(folder.join("gsp*.bin")));
        let file = |path: PathBuf| {
            let name = path.file_name()?.to_str()?.to_owned();
            self.first_file([self.host.resolve(path)], Role::Firmware { name })
        };
        folders.find(|paths| !paths.is_empty()).into_iter().flatten().filter_map(file).collect()
    }

    fn fixed_file(&self, target: &'static str) -> Option<DriverFile> {
        let name = Path::new(target).file_name()?;
        let tail = ["/etc/", "/usr/share/", "/usr/lib/"]
            .iter()
            .find_map(|base| target.strip_prefix(base))?;
        // The RHEL family puts the architecture in the name.
        let tails = [tail.to_owned(), tail.replace(".json", &format!(".{ARCH}.json"))];
        let bases =
            ["/etc", "/usr/share", "/usr/local/share", "/share", "/usr/lib", "/usr/lib64", "/"];
        let usual =
            bases.iter().flat_map(|base| tails.iter().map(move |tail| Path::new(base).join(tail)));
        let beside_libraries = self
            .library_folders
            .iter()
            .flat_map(|folder| [folder.join(name), folder.join("nvidia/xorg").join(name)]);
        let paths = usual.chain(beside_libraries).filter_map(|path| self.on_host(&path));
        self.first_file(paths, Role::Fixed { target })
    }

    fn sockets(&self) -> Vec<SocketFolder> {
        // Connecting needs no write access, and a writable folder would let a pod replace the socket.
        let daemons = SOCKET_FOLDERS.into_iter().filter_map(|target| {
            let paths = [self.on_host(target.as_ref()), Some(self.host.resolve(target))];
            let path =
                paths.into_iter().flatten().find(|path| self.host.unresolved(path).is_dir())?;
            Some(SocketFolder { path, target, writable: false })
        });
        // Anyone can plant a symlink in /tmp.
        let mps = fs::symlink_metadata(self.host.unresolved(MPS_FOLDER.as_ref()))
            .is_ok_and(|folder| folder.is_dir() && folder.uid() == 0)
            .then(|| SocketFolder { path: MPS_FOLDER.into(), target: MPS_FOLDER, writable: true });
        daemons.chain(mps).collect()
    }
}
