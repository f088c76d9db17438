//! Builds container images as tar files, without Docker.

mod cuda;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use gpuyard_sim::machine::DEFAULT_DRIVER;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

use crate::{
    build::{self, Built},
    release,
    run::Run,
    tools,
};

pub const AGENT: &str = concat!("gpuyard.local/gpuyard:", env!("CARGO_PKG_VERSION"));
/// Under its upstream name, which the chart asks for.
const SCHEDULER: &str = "registry.k8s.io/kube-scheduler";
pub const PAUSE: &str = "gpuyard.local/pause:dev";
/// Has this machine's glibc, which on Debian and Ubuntu looks in the multiarch folder.
pub const WORKLOAD: &str = "gpuyard.local/workload:dev";
/// Has CentOS 7's glibc, which looks only in `/usr/lib64`.
pub const WORKLOAD_RHEL: &str = "gpuyard.local/workload:rhel";

/// Laid out like vLLM's: its cache lists a cuda-compat that is older than the simulated driver.
pub const VLLM: &str = "gpuyard.local/workload:vllm";
/// Laid out like NVIDIA's CUDA images, with a cuda-compat of [`NEWER_DRIVER`] that nothing lists.
pub const CUDA: &str = "gpuyard.local/workload:cuda";
pub const CUDA_RHEL: &str = "gpuyard.local/workload:cuda-rhel";

/// Stands in for NVIDIA's driver images, in the simulator's default version and these two.
pub const DRIVER: &str = "gpuyard.local/driver";
pub const NEWER_DRIVER: &str = "590.48.01";
/// Its container fails, as when the modules do not build.
pub const BAD_DRIVER: &str = "590.99.99";

/// What our programs and NVIDIA's libraries link with.
const GLIBC: [&str; 5] = ["libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1"];
const OCI: &str = "application/vnd.oci.image";
const LOADER: &str = "ld-linux-x86-64.so.2";

#[derive(Clone)]
enum Entry {
    Folder(u32),
    File(Vec<u8>),
    Link(String),
}

#[derive(Clone)]
pub struct Image {
    tag: String,
    architecture: &'static str,
    config: Value,
    entries: BTreeMap<PathBuf, Entry>,
}

fn agent_without_glibc(gpuyard: &Path) -> Result<Image> {
    let mut image = Image::new(AGENT, json!({ "Entrypoint": ["/usr/bin/gpuyard"] }));
    image.copy("usr/bin/gpuyard", gpuyard)?;
    // A reset mounts the driver's sockets here.
    image.put("var/run", Entry::Folder(0o755));
    Ok(image)
}

pub fn agent(built: &Built) -> Result<Image> {
    let mut image = agent_without_glibc(&built.gpuyard)?;
    image.add_own_glibc(built)?;
    Ok(image)
}

pub fn agent_for_arm(gpuyard: &Path) -> Result<Image> {
    let (mut image, from) = (agent_without_glibc(gpuyard)?, crate::arm::libraries()?);
    for name in GLIBC.into_iter().chain(["libgcc_s.so.1", "ld-linux-aarch64.so.1"]) {
        image.copy(Path::new("usr/lib").join(name), &from.join(name))?;
    }
    Ok(Image { architecture: "arm64", ..image })
}

pub fn release(built: &Built) -> Result<Image> {
    let image = agent(&Built { gpuyard: release::build()?.gpuyard, ..built.clone() })?;
    Ok(Image { tag: format!("gpuyard.local/gpuyard:{}", release::TAG), ..image })
}

/// Every image that a node starts with.
pub fn all(built: &Built, with_cuda: bool) -> Result<Vec<Image>> {
    let [mut pause, mut debian, mut rhel] = [PAUSE, WORKLOAD, WORKLOAD_RHEL]
        .map(|tag| Image::new(tag, json!({ "Cmd": ["sleep", "2147483647"] })));
    pause.add_busybox()?;
    debian.add_own_glibc(built)?;
    rhel.add_glibc(
        &build::sysroot()?.join("lib64"),
        "usr/lib64",
        &tools::SYSROOT.fetch()?.join("lib"),
    )?;
    for image in [&mut debian, &mut rhel] {
        image.add_busybox()?;
        image.add_linker()?;
        image.copy("usr/bin/nvml-client", &built.sim.tools)?;
        for name in ["cuda-client", "load-library", "library-version"] {
            image.put(format!("usr/bin/{name}"), Entry::Link("nvml-client".into()));
        }
    }
    let mut scheduler =
        Image::new(&format!("{SCHEDULER}:v{}", tools::kubernetes()?.version()), json!({}));
    scheduler.add_own_glibc(built)?;
    scheduler
        .copy("usr/local/bin/kube-scheduler", &tools::kubernetes()?.program("kube-scheduler")?)?;
    let cuda = with_cuda.then(|| cuda::images(built, &debian, &rhel)).transpose()?;
    Ok([agent(built)?, scheduler, pause, debian, rhel]
        .into_iter()
        .chain(cuda.into_iter().flatten())
        .collect())
}

pub fn drivers(built: &Built) -> Result<Vec<Image>> {
    let mut base = Image::new(DRIVER, json!({ "Entrypoint": ["nvidia-driver", "init"] }));
    base.add_own_glibc(built)?;
    base.add_busybox()?;
    base.put(
        "usr/local/bin/nvidia-driver",
        Entry::File(include_bytes!("image/nvidia-driver.sh").into()),
    );
    for (path, source) in [
        ("usr/bin/driver-steps", &built.sim.tools),
        ("opt/nvml.so", &built.sim.nvml),
        ("opt/cuda.so", &built.sim.cuda),
    ] {
        base.copy(path, source)?;
    }
    let tagged = |version: &str| {
        let mut image = Image { tag: format!("{DRIVER}:{version}-ubuntu24.04"), ..base.clone() };
        let fate = if version == BAD_DRIVER { "FAILS_TO_BUILD=1" } else { "BUILDS=1" };
        image.config["Env"] =
            json!([image.config["Env"][0], format!("DRIVER_VERSION={version}"), fate]);
        image
    };
    Ok([DEFAULT_DRIVER, NEWER_DRIVER, BAD_DRIVER].map(tagged).into())
}

impl Image {
    fn new(tag: &str, mut config: serde_json::Value) -> Self {
        config["Env"] = json!(["PATH=/usr/local/bin:/usr/bin"]);
        let mut image =
            Self { tag: tag.into(), architecture: "amd64", config, entries: BTreeMap::new() };
        for (name, target) in [("bin", "usr/bin"), ("lib", "usr/lib"), ("lib64", "usr/lib64")] {
            image.put(name, Entry::Link(target.into()));
            image.put(target, Entry::Folder(0o755));
        }
        image.put("tmp", Entry::Folder(0o1777));
        image
    }

    fn put(&mut self, path: impl AsRef<Path>, entry: Entry) {
        for folder in path.as_ref().ancestors().skip(1).filter(|folder| *folder != Path::new("")) {
            self.entries.entry(folder.to_owned()).or_insert(Entry::Folder(0o755));
        }
        self.entries.insert(path.as_ref().to_owned(), entry);
    }

    fn copy(&mut self, path: impl AsRef<Path>, source: &Path) -> Result<()> {
        self.put(
            path,
            Entry::File(
                fs::read(source).with_context(|| format!("cannot read {}", source.display()))?,
            ),
        );
        Ok(())
    }

    fn add_own_glibc(&mut self, built: &Built) -> Result<()> {
        let libc = libraries(&built.gpuyard)?
            .into_iter()
            .find(|path| path.ends_with(GLIBC[0]))
            .context("gpuyard has no libc")?;
        let folder = libc.with_file_name("").canonicalize()?;
        self.add_glibc(&folder, folder.strip_prefix("/")?, &folder)
    }

    fn add_glibc(&mut self, from: &Path, to: impl AsRef<Path>, libgcc_folder: &Path) -> Result<()> {
        self.copy(Path::new("usr/lib64").join(LOADER), &from.join(LOADER))?;
        self.copy(to.as_ref().join("libgcc_s.so.1"), &libgcc_folder.join("libgcc_s.so.1"))?;
        GLIBC.iter().try_for_each(|name| self.copy(to.as_ref().join(name), &from.join(name)))
    }

    fn add_busybox(&mut self) -> Result<()> {
        let own = ["/usr/sbin/busybox", "/usr/bin/busybox"].map(PathBuf::from);
        let is_static =
            |path: &PathBuf| path.exists() && libraries(path).unwrap_or_default().is_empty();
        let busybox = own
            .into_iter()
            .find(is_static)
            .map_or_else(|| tools::BUSYBOX.program("busybox"), Ok)?;
        for applet in Command::new(&busybox).arg("--list").read()?.lines() {
            self.put(format!("usr/bin/{applet}"), Entry::Link("busybox".into()));
        }
        self.copy("usr/bin/busybox", &busybox)
    }

    /// This machine's `ld`, with a loader and libraries of its own so that it runs in any image.
    fn add_linker(&mut self) -> Result<()> {
        let linker = Path::new("/usr/bin/ld");
        for path in libraries(linker)?.into_iter().chain([linker.to_owned()]) {
            self.copy(Path::new("opt/ld").join(path.file_name().unwrap_or_default()), &path)?;
        }
        let script =
            format!("#!/bin/sh\nexec /opt/ld/{LOADER} --library-path /opt/ld /opt/ld/ld \"$@\"\n");
        self.put("usr/bin/ld", Entry::File(script.into()));
        Ok(())
    }
}

fn libraries(program: &Path) -> Result<Vec<PathBuf>> {
    let listing = Command::new("ldd").arg(program).env_remove("LD_LIBRARY_PATH").read()?;
    Ok(listing.split_whitespace().filter(|word| word.starts_with('/')).map(Into::into).collect())
}

/// An OCI archive, which `docker load` reads too. Neighbours with one tag become one image for several processors.
/// The same input gives the same bytes.
pub fn archive(images: &[Image]) -> Result<Vec<u8>> {
    let (mut entries, mut index, mut for_docker) = (BTreeMap::new(), Vec::new(), Vec::new());
    let path = |blob: &Value| {
        format!("blobs/{}", blob["digest"].as_str().unwrap_or_default().replace(':', "/"))
    };
    let mut store = |kind: &str, bytes: Vec<u8>| {
        let blob = json!({ "mediaType": format!("{OCI}.{kind}"), "digest": format!("sha256:{}", sha256(&bytes)), "size": bytes.len() });
        entries.insert(path(&blob).into(), Entry::File(bytes));
        blob
    };
    for kin in images.chunk_by(|a, b| a.tag == b.tag) {
        let (tag, mut manifests) = (&kin[0].tag, Vec::new());
        for image in kin {
            let layer = store("layer.v1.tar", tar(&image.entries)?);
            let rootfs = json!({ "type": "layers", "diff_ids": [layer["digest"]] });
            let config = json!({ "architecture": image.architecture, "os": "linux", "config": image.config, "rootfs": rootfs });
            let config = store("config.v1+json", config.to_string().into());
            // Docker's own format has one image for each tag.
            if manifests.is_empty() {
                for_docker.push(
                    json!({ "Config": path(&config), "RepoTags": [tag], "Layers": [path(&layer)] }),
                );
            }
            let manifest = json!({ "schemaVersion": 2, "mediaType": format!("{OCI}.manifest.v1+json"), "config": config, "layers": [layer] });
            let mut manifest = store("manifest.v1+json", manifest.to_string().into());
            manifest["platform"] = json!({ "architecture": image.architecture, "os": "linux" });
            manifests.push(manifest);
        }
        let mut top = match &manifests[..] {
            [only] => only.clone(),
            all => {
                let list = json!({ "schemaVersion": 2, "mediaType": format!("{OCI}.index.v1+json"), "manifests": all });
                store("index.v1+json", list.to_string().into())
            }
        };
        top["annotations"] =
            json!({ "io.containerd.image.name": tag, "org.opencontainers.image.ref.name": tag });
        index.push(top);
    }
    let tops = [
        ("oci-layout", json!({ "imageLayoutVersion": "1.0.0" })),
        ("index.json", json!({ "schemaVersion": 2, "manifests": index })),
        ("manifest.json", json!(for_docker)),
    ];
    entries
        .extend(tops.map(|(name, content)| (name.into(), Entry::File(content.to_string().into()))));
    tar(&entries)
}

fn tar(entries: &BTreeMap<PathBuf, Entry>) -> Result<Vec<u8>> {
    let mut builder = Builder::new(Vec::new());
    for (path, entry) in entries {
        let mut header = Header::new_gnu();
        let (kind, mode, data) = match entry {
            Entry::Folder(mode) => (EntryType::Directory, *mode, &[][..]),
            Entry::File(bytes) => (EntryType::Regular, 0o755, &bytes[..]),
            Entry::Link(target) => {
                header.set_link_name(target)?;
                (EntryType::Symlink, 0o777, &[][..])
            }
        };
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(data.len() as u64);
        builder.append_data(&mut header, path, data)?;
    }
    Ok(builder.into_inner()?)
}

pub fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}
