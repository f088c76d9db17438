//! One program under several names: the simulated machine's own programs, and the
//! workload image's clients, which reach the driver by bare name as any CUDA program does.

mod cuda;
mod driver_container;
mod load;
mod query;
mod steps;
mod whence;

use std::{
    env, fs,
    path::Path,
    process::ExitCode,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use gpuyard_sim::{health, kernel, library, live, mig, state::State};
use nvml_wrapper::Nvml;

fn main() -> ExitCode {
    let words: Vec<String> = env::args().collect();
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    let name = words.first().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
    let outcome = match (name, words.get(1..).unwrap_or_default()) {
        ("nvidia-smi" | "nvml-client", []) => nvml(true),
        ("nvidia-smi" | "nvml-client", ["-L" | "--list-gpus"]) => nvml(false),
        ("nvidia-smi" | "nvml-client", ["time"]) => time_nvml(),
        ("nvidia-smi", ["-r" | "--gpu-reset", "-i", card]) => reset(card),
        ("nvidia-smi", ["-i", card, "-mig", mode @ ("0" | "1")]) => {
            set_mig_mode(card, *mode == "1")
        }
        (
            "nvidia-smi",
            ["compute-policy", "-i", card, "--set-timeslice", slice @ ("0" | "1" | "2" | "3")],
        ) => set_time_slice(card, slice),
        ("nvidia-smi", [fields, "--format=csv,noheader,nounits", "-i", card]) => {
            query::run(fields, card)
        }
        ("nv-fabricmanager", []) => manage_fabric(),
        ("cuda-client", []) => cuda::list_devices(),
        ("cuda-client", ["hold"]) => cuda::list_devices().map(|()| steps::run(&["hold"])),
        ("cuda-client", steps) => {
            steps::run(steps);
            Ok(())
        }
        ("whence", ["runtime", path]) => whence::runtime(path),
        ("whence", [route, names @ ..]) => whence::functions(route, names),
        ("nvidia-persistenced", []) => live::serve("/".as_ref()).map_err(Into::into),
        ("load-library", names) => names.iter().try_for_each(|name| cuda::load(name).map(drop)),
        ("library-version", names) => whence::versions(names),
        ("driver-steps", [step]) => driver_container::run(step),
        ("modprobe", arguments) => modprobe(arguments),
        _ => Err(anyhow::anyhow!(
            "usage: nvidia-smi [-L|-r -i GPU], nvml-client [-L|time], cuda-client [STEP...], load-library NAME..., library-version NAME..."
        )),
    };
    outcome
        .map_err(|error| eprintln!("{name}: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn nvml(in_full: bool) -> Result<()> {
    let nvml = Nvml::init().context("Failed to initialize NVML")?;
    if in_full {
        println!("Driver Version: {}", nvml.sys_driver_version()?);
    }
    for index in 0..nvml.device_count()? {
        let device = nvml.device_by_index(index)?;
        println!("GPU {index}: {} (UUID: {})", device.name()?, device.uuid()?);
        for (index, mig) in (0..device.mig_device_count()?)
            .filter_map(|index| Some((index, device.mig_device_by_index(index).ok()?)))
        {
            println!("  MIG Device {index}: (UUID: {})", mig.uuid()?);
        }
        if in_full {
            println!("  Minor: {}", device.minor_number()?);
            if let Ok(memory) = device.memory_info() {
                println!("  Memory: {} MiB / {} MiB", memory.used >> 20, memory.total >> 20);
            }
            for process in device.running_compute_processes()? {
                println!("  Process: {}", process.pid);
            }
        }
    }
    Ok(())
}

/// Prints the microseconds that any client pays before it can ask about the cards.
fn time_nvml() -> Result<()> {
    let start = Instant::now();
    let nvml = Nvml::init()?;
    nvml.sys_cuda_driver_version()?;
    (0..nvml.device_count()?).try_for_each(|index| nvml.device_by_index(index).map(drop))?;
    println!("{}", start.elapsed().as_micros());
    Ok(())
}

/// The real one complains on standard output too.
fn reset(card: &str) -> Result<()> {
    let program = env::current_exe()?;
    let root = library::machine_of(&program).context("this machine has no simulated GPU")?;
    health::reset(root, card).inspect_err(|error| println!("{error:#}"))
}

fn set_mig_mode(card: &str, is_on: bool) -> Result<()> {
    let program = env::current_exe()?;
    let root = library::machine_of(&program).context("this machine has no simulated GPU")?;
    mig::set_mode(root, card, is_on).inspect_err(|error| println!("{error:#}"))
}

/// Only noted, for a test to read. The simulated card has one length of time slice.
fn set_time_slice(card: &str, slice: &str) -> Result<()> {
    let program = env::current_exe()?;
    let root = library::machine_of(&program).context("this machine has no simulated GPU")?;
    Ok(fs::write(root.join(format!("run/time-slice-{card}")), slice)?)
}

/// A node's services cannot stay down, so while the fabric is, this one goes by another name.
fn manage_fabric() -> Result<()> {
    let socket = Path::new("/").join(health::FABRIC_MANAGER_SOCKET);
    fs::create_dir_all(socket.with_file_name("")).and_then(|()| fs::write(socket, ""))?;
    loop {
        let is_down =
            State::load("/".as_ref())?.machine.gpus.iter().any(|gpu| gpu.health.is_fabric_down);
        fs::write("/proc/self/comm", if is_down { "stopped" } else { "nv-fabricmanager" })?;
        sleep(Duration::from_millis(500));
    }
}

/// Never touches the real kernel.
fn modprobe(arguments: &[&str]) -> Result<()> {
    let root = Path::new("/");
    match arguments {
        ["nvidia"] => kernel::load(root, false),
        ["nvidia-uvm" | "nvidia_uvm"] => kernel::load(root, true),
        ["-r", "nouveau"] => kernel::unload_nouveau(root),
        ["-r", "nvidia"] => kernel::unload(root),
        _ => bail!("FATAL: Module {} not found", arguments.join(" ")),
    }
}
