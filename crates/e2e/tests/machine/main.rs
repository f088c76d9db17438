//! The built binary and the host crate, on simulated machines in temporary folders. Needs no root.
#![allow(clippy::unwrap_used)]

mod cards;
mod cdi;
mod compat;
mod configs;
mod discovery;
mod doctor;
mod explain;
mod gpus;
mod health;
mod import;
mod interception;
mod limiter;
mod metrics;
mod outputs;
mod pacing;
mod released;
mod selftest;
mod shim;
mod simulator;
mod staging;

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Output},
    sync::LazyLock,
};

use gpuyard_core::{driver::resources::DriverResources, model::gpu::Gpu};
use gpuyard_host::{
    Root,
    worker::{self, Worker, WorkerConnection, WorkerPool},
};
use gpuyard_sim::{install::Layout, machine::Machine};
use tempfile::TempDir;
use testbed::build::{Built, Profile, build};

static BUILT: LazyLock<Built> = LazyLock::new(|| build(Profile::Dev).unwrap());

/// Ubuntu's library folder, within a machine.
const LIBRARIES: &str = gpuyard_core::driver::files::MULTIARCH.split_at(1).1;

struct Sim(TempDir);

impl Sim {
    fn new(spec: &str, layout: Layout) -> Self {
        let dir = tempfile::tempdir().unwrap();
        testbed::sim::lay_out(
            dir.path(),
            &Machine::from_spec(spec, "test").unwrap(),
            layout,
            &BUILT.sim,
        )
        .unwrap();
        Self(dir)
    }

    fn dir(&self) -> &Path {
        self.0.path()
    }

    fn root(&self) -> Root {
        Root::open(self.dir()).unwrap()
    }

    fn resources(&self) -> DriverResources {
        gpuyard_host::observe(&self.root(), &gpuyard_host::cards(&self.root()), None).unwrap()
    }

    fn worker(&self) -> (Worker, WorkerConnection) {
        self.worker_in(&WorkerPool::default())
    }

    fn worker_in(&self, pool: &WorkerPool) -> (Worker, WorkerConnection) {
        let libraries = self.dir().join(LIBRARIES);
        let mut command = Command::new(&BUILT.gpuyard);
        command.arg(worker::SUBCOMMAND).env("LD_LIBRARY_PATH", &libraries);
        (Worker::start_as(command, &libraries, pool).unwrap(), pool.connect(worker::DEADLINE))
    }

    /// The cards as the product reads them, with a worker that knows them.
    fn cards(&self) -> (Worker, WorkerConnection, Vec<Gpu>) {
        let (worker, mut line) = self.worker();
        let gpus = line.cards().unwrap().gpus;
        (worker, line, gpus)
    }

    fn remove_library(&self, stem: &str) {
        for path in self.root().glob(format!("/{LIBRARIES}/{stem}.so*")) {
            fs::remove_file(self.root().unresolved(&path)).unwrap();
        }
    }

    fn gpuyard(&self, words: &str) -> Output {
        Command::new(&BUILT.gpuyard)
            .args(words.split(' '))
            .arg("--root")
            .arg(self.dir())
            .output()
            .unwrap()
    }
}

/// Debian's packages of NVIDIA's driver, unpacked.
fn real_driver() -> PathBuf {
    testbed::tools::DEBIAN_DRIVER.fetch().unwrap()
}

/// The files of one folder of captures, which must have some.
fn real_data(folder: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(testbed::data_dir().join(folder)).expect(folder);
    let paths = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
    assert!(!paths.is_empty(), "{folder} is empty");
    paths
}
