//! Output paths that are not regular files.

use std::{fs, os::unix::fs::FileTypeExt, process::Command, thread};

use gpuyard_sim::install::Layout;
use testbed::run::Run;

use crate::{BUILT, Sim};

fn with_lists() -> (Sim, String) {
    let sim = Sim::new("t4", Layout::Ubuntu);
    sim.root().write("/nodes", "sn,cpu_milli,memory_mib,gpu\nn,8000,8192,1").unwrap();
    sim.root().write("/pods", "name,cpu_milli,memory_mib,num_gpu,gpu_milli\np,1,1,1,500").unwrap();
    let replay =
        format!("replay --nodes {0}/nodes --pods {0}/pods --placements", sim.dir().display());
    (sim, replay)
}

#[test]
fn a_pipe_is_written_through() {
    let (sim, replay) = with_lists();
    let (dir, pipe) = (sim.dir().display(), sim.dir().join("pipe"));
    Command::new("mkfifo").arg(&pipe).run().unwrap();
    for (words, start) in [
        (replay, &b"pod,node,gpus\np,n,0\n"[..]),
        (format!("cdi generate --root {dir} --output"), b"{"),
        (format!("doctor --root {dir} --bundle"), b"\x1f\x8b"),
    ] {
        let own = pipe.clone();
        let reader = thread::spawn(move || fs::read(own).unwrap());
        Command::new(&BUILT.gpuyard).words(&words).arg(&pipe).output().unwrap();
        assert!(pipe.metadata().unwrap().file_type().is_fifo(), "{words}");
        assert!(reader.join().unwrap().starts_with(start), "{words}");
    }

    let output = sim.gpuyard("runtime configure --engine docker --config /pipe");
    assert!(String::from_utf8(output.stderr).unwrap().contains("/pipe is not a regular file"));
}

#[test]
fn a_file_behind_standard_output_gets_all_of_it() {
    let (sim, replay) = with_lists();
    // A link of our own, so that a fault here cannot replace the machine's /dev/stdout.
    let [link, out] = ["link", "out"].map(|name| sim.dir().join(name));
    std::os::unix::fs::symlink("/proc/self/fd/1", &link).unwrap();
    Command::new(&BUILT.gpuyard)
        .words(&replay)
        .arg(link)
        .stdout(fs::File::create(&out).unwrap())
        .run()
        .unwrap();
    assert_eq!(
        fs::read_to_string(out).unwrap(),
        "pod,node,gpus\np,n,0\n50.00% of 1 GPUs allocated; 1 of 1 pods placed\n"
    );
}
