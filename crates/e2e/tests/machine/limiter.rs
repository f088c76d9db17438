//! The limiter, preloaded into clients of the simulated driver.

use std::{
    fs,
    io::{BufRead, BufReader, Lines, Write},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, ChildStdout, Command, Stdio},
};

use gpuyard_core::model::units::Mib;
use gpuyard_host::limits::{self, Limits};
use gpuyard_sim::{install::Layout, state::State};
use testbed::run::{Run, wait_for};

use crate::{BUILT, LIBRARIES, Sim};

/// What is left of 3 GiB beside a context.
const EMPTY: &str = "2546 of 3072 MiB free";

/// A container with 3 GiB of the first of two T4s, and 1 GiB of the second.
pub(crate) struct Container {
    sim: Sim,
    cards: Vec<String>,
}

pub(crate) struct Client(Child, Lines<BufReader<ChildStdout>>);

impl Container {
    pub(crate) fn new() -> Self {
        let sim = Sim::new("t4*2", Layout::Ubuntu);
        let cards = Vec::from_iter(
            State::load(sim.dir()).unwrap().machine.gpus.into_iter().map(|gpu| gpu.uuid),
        );
        // Not in CUDA's order.
        limits::prepare(
            &sim.root(),
            "/share".as_ref(),
            &[(1, 1024), (0, 3072)].map(|(at, mib)| (cards[at].as_str().into(), Mib(mib))),
        )
        .unwrap();
        Self { sim, cards }
    }

    pub(crate) fn library(&self) -> PathBuf {
        limits::preload_path(&self.sim.dir().join("share"))
    }

    pub(crate) fn libraries(&self) -> PathBuf {
        self.sim.dir().join(LIBRARIES)
    }

    fn limits(&self) -> Limits {
        Limits::open(&self.sim.root(), "/share".as_ref()).unwrap()
    }

    fn neighbour(&self) -> Command {
        let mut client = Command::new(&BUILT.sim.tools);
        client.arg0("cuda-client").env_clear().env("LD_LIBRARY_PATH", self.libraries());
        client
    }

    fn start(&self) -> Client {
        let mut command = self.neighbour();
        command.arg("-").env("LD_PRELOAD", self.library());
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Client(child, lines)
    }
}

impl Client {
    fn send(&mut self, step: &str) {
        writeln!(self.0.stdin.as_ref().unwrap(), "{step}").unwrap();
    }

    fn receive(&mut self) -> String {
        self.1.next().unwrap().unwrap().split_once(": ").unwrap().1.into()
    }

    /// The answer to the last of the steps. The others must succeed.
    #[track_caller]
    fn ask(&mut self, steps: &str) -> String {
        let mut answer = String::from("ok");
        for step in steps.split(' ') {
            assert_eq!(answer, "ok", "before {step} of {steps}");
            self.send(step);
            answer = self.receive();
        }
        answer
    }

    #[track_caller]
    fn is_refused(&mut self, steps: &str) {
        let answer = self.ask(steps);
        assert!(answer.ends_with(" gave 2"), "{steps}: {answer}");
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

#[test]
fn every_kind_of_memory_is_capped_by_every_route() {
    let container = Container::new();
    for route in ["handle", "global", "12000/0", "12000/2"] {
        let mut client = container.start();
        assert_eq!(client.ask(&format!("route={route} info")), EMPTY);
        for kind in
            "linear pitched managed async pool managed-pool default-managed-pool virtual array array3d mipmap graph".split(' ')
        {
            assert_eq!(
                client.ask(&format!("{kind}=1600 info")),
                "946 of 3072 MiB free",
                "{route} {kind}"
            );
            client.is_refused(&format!("{kind}=2600"));
            if kind != "graph" {
                client.is_refused("linear=1000");
            }
            // What a pool or a graph has kept is given back when it is needed.
            assert_eq!(client.ask("free linear=2500 free info"), EMPTY, "{route} {kind}");
        }
    }
}

#[test]
fn what_is_not_the_containers_own_on_the_card_is_free() {
    assert_eq!(Container::new().start().ask("host=4000 import=4000 free free info"), EMPTY);
}

#[test]
fn contexts_and_code_count() {
    let container = Container::new();
    let (mut first, mut second) = (container.start(), container.start());
    assert_eq!(first.ask("module=224 linear=1900 info"), "422 of 3072 MiB free");
    assert_eq!(second.ask("info"), "cuDevicePrimaryCtxRetain gave 2");
    assert_eq!(first.ask("reset nvml"), "0 of 3072 MiB used");
    assert_eq!(second.ask("linear=2000 info"), "546 of 3072 MiB free");
    assert_eq!(second.ask("device=1 info"), "498 of 1024 MiB free");
    assert_eq!(container.limits().counters(&container.cards[0]).unwrap().refusals, 1);
}

#[test]
fn where_nvml_tells_nothing_a_process_is_taken_to_be_pytorch() {
    let container = Container::new();
    container.sim.remove_library("libnvidia-ml");
    assert_eq!(
        container.start().ask("async=64 free sync linear=1000 info"),
        "1322 of 3072 MiB free"
    );
}

#[test]
fn racing_threads_and_processes_stay_within_the_share() {
    let container = Container::new();
    let mut clients = [(); 3].map(|()| container.start());
    clients.iter_mut().for_each(|client| _ = client.ask("sync"));
    clients.iter_mut().for_each(|client| client.send("fill=4"));
    let mut got = 0;
    let mut add = |answer: String| got += answer.trim_end_matches(" MiB").parse::<u32>().unwrap();
    clients.iter_mut().for_each(|client| add(client.receive()));
    // Two that race for the last page may both be refused.
    add(clients[0].ask("fill=1"));
    assert_eq!(got, 3072 - 3 * 526);
    let seen = container.neighbour().args(["linear=11000", "info"]).read().unwrap();
    assert_eq!(seen, "linear=11000: ok\ninfo: 314 of 14912 MiB free");
}

#[test]
fn a_killed_process_gives_back_its_memory_and_blocks_nobody() {
    let container = Container::new();
    let mut survivor = container.start();
    for _ in 0..5 {
        let mut victim = container.start();
        assert_eq!(victim.ask("linear=1000 managed=500"), "ok");
        victim.send("churn");
        survivor.is_refused("linear=1000");
        drop(victim);
        assert_eq!(survivor.ask("linear=2500 free info"), EMPTY);
    }
}

#[test]
fn a_forked_child_has_books_of_its_own() {
    let container = Container::new();
    let mut command = container.neighbour();
    let output = command
        .env("LD_PRELOAD", container.library())
        .words("nvml fork linear=2000 info")
        .read()
        .unwrap();
    assert_eq!(output.matches("info: 546 of 3072 MiB free").count(), 2, "{output}");
}

#[test]
fn a_capture_survives_the_limiter() {
    let container = Container::new();
    assert_eq!(
        container.start().ask("async=64 capture async=64 other-stream=2400 end-capture"),
        "ok"
    );
    let broken = container.neighbour().words("capture info end-capture").read().unwrap();
    assert!(
        broken.ends_with("cuStreamEndCapture gave 901"),
        "the simulated capture is too sturdy: {broken}"
    );
}

#[test]
fn a_launch_waits_for_its_budget_but_not_for_an_absent_agent() {
    let container = Container::new();
    let (limits, card, mut client) = (container.limits(), &container.cards[0], container.start());
    limits.set_pace(card, 15, 1);
    client.send("burn=100,0.1");
    let mut beat = 1;
    let counters = wait_for("a launch to wait", || {
        beat += 1;
        limits.set_pace(card, 15, beat);
        let counters = limits.counters(card).filter(|counters| counters.waited_nanos > 50_000_000);
        counters.ok_or(anyhow::anyhow!("none has"))
    });
    assert_eq!(counters.unwrap().launches, 16);
    assert!(client.receive().ends_with('%'));
    let waited = limits.counters(card).unwrap().waited_nanos;
    assert!(client.ask("burn=100,0.01,graph").ends_with('%'));
    assert_eq!(limits.counters(card).unwrap().waited_nanos, waited);
}

#[test]
fn a_program_that_is_linked_with_the_driver_is_capped() {
    let container = Container::new();
    let (source, program) =
        (container.sim.dir().join("linked.rs"), container.sim.dir().join("linked"));
    let text = r#"
        unsafe extern "C" {
            safe fn cuInit(flags: u32) -> u32;
            safe fn cuCtxCreate_v2(context: &mut u64, flags: u32, device: i32) -> u32;
            safe fn cuMemAlloc_v2(address: &mut u64, bytes: u64) -> u32;
        }
        fn main() {
            print!("{:?}", [cuInit(0), cuCtxCreate_v2(&mut 0, 0, 0), cuMemAlloc_v2(&mut 0, 2 << 30), cuMemAlloc_v2(&mut 0, 2 << 30)]);
        }"#;
    fs::write(&source, text).unwrap();
    let is_arm = cfg!(target_arch = "aarch64");
    let mut rustc = if is_arm { testbed::arm::rustc().unwrap() } else { Command::new("rustc") };
    rustc.words("--edition 2024 -l dylib:+verbatim=libcuda.so.1 -L").arg(container.libraries());
    rustc.arg(source).arg("-o").arg(&program).run().unwrap();
    let output = Command::new(program)
        .env("LD_LIBRARY_PATH", container.libraries())
        .env("LD_PRELOAD", container.library())
        .output()
        .unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "[0, 0, 0, 2]");
    assert_eq!(
        String::from_utf8_lossy(&output.stderr),
        "gpuyard: refused 2048 MiB of GPU memory: this container holds 2574 MiB of its share of 3072 MiB\n"
    );
}

#[test]
fn the_driver_is_asked_to_cap_a_cgroup_from_615_on() {
    use gpuyard_sim::{install, kernel};
    let sim = crate::Sim::new("t4", install::Layout::Ubuntu);
    let is_capped = || {
        let (_worker, mut line) = sim.worker();
        let card = line.cards().unwrap().gpus.remove(0).uuid;
        line.cap_cgroup(&card, "/sys/fs/cgroup/pod", 1 << 30).unwrap()
    };
    assert!(!is_capped());
    install::install(sim.dir(), &crate::BUILT.sim, install::Layout::Ubuntu, "615.71.09").unwrap();
    kernel::unload(sim.dir()).and_then(|()| kernel::load(sim.dir(), true)).unwrap();
    assert!(is_capped());
}
