//! This machine's driver and cards, as the product finds them.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use gpuyard_core::{
    driver::resources::DriverResources,
    model::gpu::{Gpu, Inventory},
};
use gpuyard_host::{
    Root, stage,
    worker::{self, Worker, WorkerConnection, WorkerPool},
};
use tempfile::TempDir;

use crate::{Child, report::Recorder};

pub(crate) struct Machine {
    /// The binary under test.
    pub(crate) gpuyard: PathBuf,
    pub(crate) resources: DriverResources,
    pub(crate) inventory: Inventory,
    libraries: TempDir,
    pool: WorkerPool,
    _worker: Worker,
}

impl Machine {
    pub(crate) fn open(gpuyard: PathBuf) -> Result<Self> {
        let (root, pool) = (&Root::this_machine(), WorkerPool::default());
        let resources = gpuyard_host::observe(root, &gpuyard_host::cards(root), None)?;
        let libraries = stage::borrow_libraries(root, &resources.driver)?;
        let mut command = Command::new(&gpuyard);
        command.arg(worker::SUBCOMMAND).env("LD_LIBRARY_PATH", libraries.path());
        let _worker = Worker::start_as(command, libraries.path(), &pool)?;
        let inventory = pool.connect(worker::DEADLINE).inventory(&[])?;
        Ok(Self { gpuyard, resources, inventory, libraries, pool, _worker })
    }

    /// A folder that holds the driver's libraries alone.
    pub(crate) fn libraries(&self) -> &Path {
        self.libraries.path()
    }

    pub(crate) fn connect(&self) -> WorkerConnection {
        self.pool.connect(worker::DEADLINE)
    }

    /// The first card whose time and memory belong to nobody.
    pub(crate) fn idle_gpu(&self) -> Result<&Gpu> {
        let is_idle = |gpu: &&Gpu| {
            let used = self.connect().processes(&gpu.uuid).unwrap_or_default();
            used.iter().map(|process| process.bytes).sum::<u64>() <= 64 << 20
        };
        (self.inventory.gpus.iter())
            .filter(|gpu| !gpu.is_in_mig_mode() && gpu.compute_mode.is_shareable())
            .find(is_idle)
            .context("each card is in use, in MIG mode or in an exclusive compute mode; free one")
    }

    /// The child sees the driver's libraries and that card alone.
    pub(crate) fn child(&self, child: &Child, gpu: &Gpu) -> Result<Command> {
        let mut command = child.command()?;
        command
            .env_clear()
            .env("LD_LIBRARY_PATH", self.libraries())
            .env("CUDA_VISIBLE_DEVICES", &*gpu.uuid)
            .env("CUDA_CACHE_DISABLE", "1");
        Ok(command)
    }

    pub(crate) fn describe(&self, recorder: &Recorder) {
        let (root, driver) = (Root::this_machine(), &self.resources.driver);
        let system = root.read("/etc/os-release").unwrap_or_default();
        let system = system.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
        let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
        let user = if rustix::process::geteuid().is_root() { "root" } else { "not root" };
        let module = root.read("/proc/driver/nvidia/version").unwrap_or_default();
        let files = Vec::from_iter(driver.files.iter().filter_map(|file| file.path.to_str()));
        let nodes = Vec::from_iter(self.resources.nodes.keys().map(String::as_str));
        let facts = [
            ("system", format!("{}, Linux {kernel}, {user}", system.unwrap_or("unknown"))),
            ("kernel module", module.lines().next().unwrap_or("unknown").into()),
            ("driver's files", files.join("\n")),
            ("device nodes", nodes.join(" ")),
        ];
        facts.into_iter().for_each(|(name, fact)| recorder.note(name, Ok(fact)));
        for gpu in &self.inventory.gpus {
            recorder.note(gpu.label(), serde_json::to_string(gpu).map_err(Into::into));
        }
    }
}
