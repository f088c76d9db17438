//! The outside programs that the harness needs, pinned, and fetched once into a cache folder.

mod apt;
mod download;

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    run::{Run, on_path},
    step,
};

pub struct Tool {
    /// The folder in the cache. It holds the version, so that a new pin is fetched anew.
    pub name: &'static str,
    /// Tried in order, where the machine has the client.
    pub sources: &'static [Source],
}

pub enum Source {
    Conda(&'static str),
    /// Debian replaces a package when it mends it, so only the start of its version is pinned.
    Debian {
        suite: &'static str,
        packages: &'static str,
        version: &'static str,
    },
    /// From this machine's own distribution, with whatever they need that it lacks.
    Apt(&'static str),
    Pip(&'static str),
    Npm(&'static str),
    /// The project's own download, and the checksum file that it publishes. `{}` in the first stands
    /// for each of `files`, and in the second for the first.
    Release {
        url: &'static str,
        checksums: &'static str,
        files: &'static str,
    },
}

use Source::{Apt, Conda, Debian, Npm, Pip, Release};

macro_rules! kubernetes {
    ($release:literal) => {
        Tool {
            name: concat!("kubernetes-", $release),
            sources: &[
                Conda(concat!("kubernetes-server=", $release, " kubernetes-node=", $release, " kubernetes-client=", $release)),
                Release {
                    url: concat!("https://dl.k8s.io/release/v", $release, "/bin/linux/amd64/{}"),
                    checksums: "{}.sha256",
                    files: "kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubelet kubeadm kubectl",
                },
            ],
        }
    };
}

/// The release that `GPUYARD_KUBERNETES` names, or else the newest.
pub fn kubernetes() -> Result<Tool> {
    Ok(match env::var("GPUYARD_KUBERNETES").as_deref() {
        Err(_) | Ok("1.34") => kubernetes!("1.34.3"),
        Ok("1.30") => kubernetes!("1.30.3"),
        Ok("1.29") => kubernetes!("1.29.4"),
        Ok(other) => bail!("GPUYARD_KUBERNETES is {other}; give 1.29, 1.30 or 1.34"),
    })
}

pub const HELM: Tool = Tool {
    name: "helm-4.2.0",
    sources: &[
        Conda("kubernetes-helm=4.2.0"),
        Release {
            url: "https://get.helm.sh/{}",
            checksums: "{}.sha256sum",
            files: "helm-v4.2.0-linux-amd64.tar.gz",
        },
    ],
};
pub const ETCD: Tool = Tool {
    name: "etcd-3.5.16",
    sources: &[
        Debian { suite: "trixie", packages: "etcd-server", version: "3.5.16" },
        Release {
            url: "https://github.com/etcd-io/etcd/releases/download/v3.5.16/{}",
            checksums: "https://github.com/etcd-io/etcd/releases/download/v3.5.16/SHA256SUMS",
            files: "etcd-v3.5.16-linux-amd64.tar.gz",
        },
    ],
};
pub const RUNC: Tool = Tool {
    name: "runc-1.1.5",
    sources: &[
        Debian { suite: "bookworm", packages: "runc", version: "1.1.5" },
        Release {
            url: "https://github.com/opencontainers/runc/releases/download/v1.1.5/{}",
            checksums: "https://github.com/opencontainers/runc/releases/download/v1.1.5/runc.sha256sum",
            files: "runc.amd64",
        },
    ],
};
pub const CNI: Tool = Tool {
    name: "cni-plugins-1.3.0",
    sources: &[
        Conda("cni-plugins=1.3.0"),
        Release {
            url: "https://github.com/containernetworking/plugins/releases/download/v1.3.0/{}",
            checksums: "{}.sha256",
            files: "cni-plugins-linux-amd64-v1.3.0.tgz",
        },
    ],
};

macro_rules! containerd {
    ($release:literal, $suite:literal, $version:literal) => {
        Tool {
            name: concat!("containerd-", $release),
            sources: &[
                Debian { suite: $suite, packages: "containerd", version: $version },
                Release {
                    url: concat!(
                        "https://github.com/containerd/containerd/releases/download/v",
                        $release,
                        "/{}"
                    ),
                    checksums: "{}.sha256sum",
                    files: concat!("containerd-", $release, "-linux-amd64.tar.gz"),
                },
            ],
        }
    };
}
pub const CONTAINERD_1_6: Tool = containerd!("1.6.20", "bookworm", "1.6.20");
pub const CONTAINERD_1_7: Tool = containerd!("1.7.24", "trixie", "1.7.24");
// Unstable keeps no old versions.
pub const CONTAINERD_2: Tool = containerd!("2.1.4", "sid", "2.");

pub const DOCKER: Tool = Tool {
    name: "docker-26.1.5",
    // Docker publishes no checksums for its downloads.
    sources: &[
        Debian { suite: "trixie", packages: "docker.io docker-cli", version: "26.1.5" },
        Apt("docker.io"),
    ],
};
/// Its runc is new enough for pods with user namespaces.
pub const PODMAN: Tool =
    Tool { name: "podman-5.8", sources: &[Conda("podman=5.8.2 crun=1.27 runc=1.4")] };
pub const BUSYBOX: Tool = Tool { name: "busybox", sources: &[Apt("busybox-static")] };
pub const IPTABLES: Tool = Tool { name: "iptables", sources: &[Apt("iptables")] };
/// CentOS 7's glibc: what we link with, and the RHEL-style image's loader.
pub const SYSROOT: Tool =
    Tool { name: "sysroot-2.17", sources: &[Conda("sysroot_linux-64=2.17 libgcc")] };
pub const ARM_COMPILER: Tool = Tool {
    name: "arm-gcc-14.3",
    sources: &[Conda("gcc_impl_linux-aarch64=14.3.0 sysroot_linux-aarch64=2.17")],
};
/// The libraries of the image for Arm, and an emulator that needs none.
pub const ARM_SYSTEM: Tool = Tool {
    name: "arm-system-bookworm",
    sources: &[Debian {
        suite: "bookworm",
        packages: "libc6-arm64-cross libgcc-s1-arm64-cross qemu-user-static",
        version: "",
    }],
};
pub const RUST_SOURCE: Tool =
    Tool { name: "rust-src-1.95.0", sources: &[Conda("--no-deps rust-src=1.95.0")] };
pub const PYTHON: Tool =
    Tool { name: "python-1", sources: &[Pip("nvidia-ml-py==13.620.70 ruff==0.17.8 mypy==2.5.0")] };

pub const WEB: Tool = Tool {
    name: "web-1",
    sources: &[Npm(
        "typescript@7.1.2 eslint@10.17.0 @eslint/js@10.0.1 globals@17.15.1 playwright-core@1.66.1",
    )],
};
/// Debian's build cannot discover pods.
pub const PROMETHEUS: Tool =
    Tool { name: "prometheus-2.34", sources: &[Conda("prometheus=2.34.0")] };
/// conda-forge's has none.
pub const PROMTOOL: Tool = Tool {
    name: "promtool-2.42",
    sources: &[
        Debian { suite: "bookworm", packages: "prometheus", version: "2.42" },
        Release {
            url: "https://github.com/prometheus/prometheus/releases/download/v2.42.0/{}",
            checksums: "https://github.com/prometheus/prometheus/releases/download/v2.42.0/sha256sums.txt",
            files: "prometheus-2.42.0.linux-amd64.tar.gz",
        },
    ],
};

/// NVIDIA's own headers, CUDA runtime and `ptxas`.
pub const CUDA: Tool = Tool {
    name: "cuda-12.9",
    sources: &[Pip(
        "nvidia-cuda-runtime-cu12==12.9.79 nvidia-cuda-nvcc-cu12==12.9.86 nvidia-nvml-dev-cu12==12.9.79",
    )],
};
/// NVIDIA's own forward-compatible libraries.
pub const CUDA_COMPAT: Tool =
    Tool { name: "cuda-compat-575", sources: &[Conda("--no-deps cuda-compat-impl=575.57.08")] };
/// NVIDIA's own libraries, as Debian lays them out.
pub const DEBIAN_DRIVER: Tool = Tool {
    name: "debian-driver-535",
    sources: &[Debian {
        suite: "bookworm",
        packages: "libcuda1 libnvidia-ml1 nvidia-smi",
        version: "535.",
    }],
};

const MICROMAMBA: Tool = Tool {
    name: "micromamba-2.3.3",
    sources: &[Release {
        url: "https://github.com/mamba-org/micromamba-releases/releases/download/2.3.3-0/{}",
        checksums: "{}.sha256",
        files: "micromamba-linux-64",
    }],
};

pub(crate) fn cache() -> Result<PathBuf> {
    let home = env::home_dir().map(|home| home.join(".cache"));
    let cache = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or(home)
        .context("set HOME or XDG_CACHE_HOME")?;
    fs::create_dir_all(cache.join("gpuyard"))?;
    Ok(cache.join("gpuyard"))
}

impl Tool {
    pub fn version(&self) -> &'static str {
        self.name.rsplit('-').next().unwrap_or_default()
    }

    /// Its folder.
    pub fn fetch(&self) -> Result<PathBuf> {
        let dir = cache()?.join(self.name);
        let lock = File::create(dir.with_added_extension("lock"))?;
        lock.lock()?;
        let complete = dir.join(".complete");
        if complete.exists() {
            return Ok(dir);
        }
        ensure!(env::consts::ARCH == "x86_64", "the harness's tools are pinned for x86_64 only");
        let mut failures = String::new();
        for source in self.sources {
            _ = fs::remove_dir_all(&dir);
            match self.fetch_from(source, &dir) {
                Ok(()) => return Ok(fs::write(complete, "").map(|()| dir)?),
                Err(error) => failures += &format!("\n  {error:#}"),
            }
        }
        bail!("cannot fetch {}:{failures}", self.name)
    }

    fn fetch_from(&self, source: &Source, dir: &Path) -> Result<()> {
        let announce = |origin: &str| step(format!("fetching {} from {origin}", self.name));
        match *source {
            Conda(packages) => {
                let client = match ["micromamba", "mamba", "conda"]
                    .into_iter()
                    .find(|client| on_path(client))
                {
                    Some(client) => client.into(),
                    None if self.sources.len() == 1 => MICROMAMBA.program("micromamba-linux-64")?,
                    None => bail!("there is no conda client"),
                };
                announce("conda-forge");
                let options =
                    "create --yes --quiet --override-channels --channel conda-forge --prefix";
                Command::new(client).words(options).arg(dir).words(packages).read().map(drop)
            }
            Debian { suite, packages, version } => {
                let apt = apt::Apt::debian(&cache()?, suite)?;
                announce(&format!("Debian {suite}"));
                apt.unpack(&apt.pinned(packages, version)?, dir)
            }
            Apt(packages) => {
                let apt =
                    apt::Apt::own(&cache()?).with_context(|| format!("install {packages}"))?;
                announce("this distribution");
                apt.unpack(&apt.with_missing_dependencies(packages)?, dir)
            }
            Pip(packages) => {
                announce("PyPI");
                Command::new("python3")
                    .words("-m pip install --quiet --target")
                    .arg(dir)
                    .words(packages)
                    .read()
                    .map(drop)
            }
            Npm(packages) => {
                announce("npm");
                Command::new("npm")
                    .words("install --ignore-scripts --prefix")
                    .arg(dir)
                    .words(packages)
                    .read()
                    .map(drop)
            }
            Release { url, checksums, files } => {
                announce("its project's releases");
                files
                    .split(' ')
                    .map(|file| url.replace("{}", file))
                    .try_for_each(|url| download::unpack(&url, &checksums.replace("{}", &url), dir))
            }
        }
    }

    /// One of its programs, wherever its source put it.
    pub fn program(&self, name: &str) -> Result<PathBuf> {
        let dir = self.fetch()?;
        let folders = [
            "bin",
            "usr/bin",
            "usr/sbin",
            "lib/cni",
            "node_modules/.bin",
            "linux-amd64",
            "etcd-v3.5.16-linux-amd64",
            "prometheus-2.42.0.linux-amd64",
            "",
        ];
        let names = [name.to_owned(), format!("{name}.amd64")];
        let mut paths = folders.iter().flat_map(|folder| {
            names.iter().map(|name| dir.join(folder).join(name)).collect::<Vec<_>>()
        });
        paths
            .find(|path| path.is_file())
            .with_context(|| format!("{} has no {name}; delete it to fetch it anew", dir.display()))
    }
}
