//! `gpuyard gpus`

use std::{fs, process::Command};

use gpuyard_sim::{
    install::{self, Layout},
    kernel,
};
use serde_json::{Value, json};
use testbed::run::Run;

use crate::{BUILT, LIBRARIES, Sim, real_data};

fn listing(sim: &Sim, options: &str) -> (Option<i32>, Value) {
    let output = sim.gpuyard(format!("gpus -o json {options}").trim());
    (output.status.code(), serde_json::from_slice(&output.stdout).unwrap())
}

fn column(listing: &Value, name: &str) -> Value {
    listing["gpus"].as_array().unwrap().iter().map(|gpu| gpu[name].clone()).collect()
}

#[test]
fn lists_cards_in_every_layout() {
    for layout in Layout::ALL {
        let (status, listing) = listing(&Sim::new("a100*3", layout), "");
        assert_eq!(status, Some(0), "{layout:?}: {listing}");
        let columns = ["index", "minor", "memoryMiB"].map(|name| column(&listing, name));
        assert_eq!(columns, [json!([0, 1, 2]), json!([1, 2, 0]), json!([40960, 40960, 40960])]);
    }
}

#[test]
fn prints_a_table() {
    let table = String::from_utf8(Sim::new("p4", Layout::Ubuntu).gpuyard("gpus").stdout).unwrap();
    let expected = "INDEX   NAME       MEMORY     RESERVED   GRANTED   FREE       MINOR   PCI            UUID\n\
                    0       Tesla P4   7680 MiB   73 MiB     0 MiB     7607 MiB   0       0000:1a:00.0   GPU-";
    assert!(table.starts_with(expected), "{table}");
}

#[test]
fn a_machine_without_gpus_is_fine() {
    assert_eq!(
        listing(&Sim::new("none", Layout::Ubuntu), ""),
        (Some(0), json!({ "gpus": [], "findings": [] }))
    );
}

#[test]
fn a_broken_driver_is_named() {
    let check = |cause: &str, options: &str, damage: &dyn Fn(&Sim)| {
        let sim = Sim::new("t4", Layout::Ubuntu);
        damage(&sim);
        let (status, listing) = listing(&sim, options);
        assert_eq!(
            (status, listing["findings"][0]["cause"].as_str()),
            (Some(1), Some(cause)),
            "{listing}"
        );
    };
    check("kernel-upgraded-module-missing", "", &|sim| kernel::unload(sim.dir()).unwrap());
    check("driver-not-installed", "", &|sim| {
        kernel::unload(sim.dir()).and_then(|()| install::uninstall(sim.dir())).unwrap()
    });
    check("driver-library-mismatch", "", &|sim| {
        install::install(sim.dir(), &BUILT.sim, Layout::Ubuntu, "590.48.01").unwrap()
    });
    check("libnvidia-ml-missing-on-host", "", &|sim| sim.remove_library("libnvidia-ml"));
    check("libnvidia-ml-missing-on-host", "", &|sim| {
        fs::write(sim.dir().join(LIBRARIES).join("libnvidia-ml.so.1"), "").unwrap()
    });
    check("wrong-driver-root", "--driver-root /opt/nvidia", &|_| {});
    check("nvml-failed", "", &|sim| fs::remove_file(sim.dir().join("dev/nvidiactl")).unwrap());
}

/// Reads the captures line by line, so that the simulator's own parser is under test too.
#[test]
#[cfg_attr(not(has_data), ignore = "needs the captures of GPUYARD_DATA")]
fn real_captures_give_their_names_memory_and_minors() {
    for path in real_data("smi/xml") {
        let (status, listing) = listing(&Sim::new(path.to_str().unwrap(), Layout::Ubuntu), "");
        let text = fs::read_to_string(&path).unwrap();
        let cards: Vec<_> = text.split("<gpu id").skip(1).collect();
        assert_eq!(
            (status, listing["gpus"].as_array().unwrap().len()),
            (Some(0), cards.len()),
            "{path:?}"
        );
        for (index, card) in cards.into_iter().enumerate() {
            let tag = |text: &str, name: &str| {
                Some(text.split_once(&format!("<{name}>"))?.1.split_once('<')?.0.to_owned())
            };
            let number =
                |text: Option<String>| text?.trim_end_matches(" MiB").parse::<usize>().ok();
            // MIG instances have memory of their own, earlier in the block.
            let own = card.split_once("</mig_devices>").map_or(card, |(_, rest)| rest);
            let memory = own
                .split_once("<fb_memory_usage>")
                .and_then(|(_, memory)| number(tag(memory, "total")));
            let minor = number(tag(card, "minor_number")).unwrap_or(index);
            let gpu = &listing["gpus"][index];
            let expected = json!([tag(card, "product_name"), tag(own, "uuid"), memory, minor]);
            assert_eq!(
                json!([gpu["name"], gpu["uuid"], gpu["memoryMiB"], gpu["minor"]]),
                expected,
                "{path:?}"
            );
        }
        let on_a_multi_node_fabric = path.ends_with("nvidia-hw-gb200.xml");
        assert_eq!(
            listing["gpus"][0]["clique"],
            json!(on_a_multi_node_fabric.then_some("00000001-0000-0000-0000-000000000001.2"))
        );
    }
}

#[test]
fn the_binary_needs_no_glibc_after_2_17() {
    let symbols = Command::new("objdump").arg("-T").arg(&BUILT.gpuyard).read().unwrap();
    let minors = symbols.split("GLIBC_2.").skip(1).map(|rest| {
        rest.split(|c: char| !c.is_ascii_digit()).next().unwrap().parse::<u32>().unwrap()
    });
    assert!(minors.max().unwrap() <= 17);
}
