//! One target for each format that gpuyard reads from others. `seeds/NAME` has the inputs to start from.

// These two are private to their crates, which would take minutes to build with coverage.
#[path = "../../host/src/elf.rs"]
mod elf;
#[path = "../../agent/src/nri/framing.rs"]
mod framing;

use std::{collections::BTreeMap, io::Write, str::from_utf8};

use gpuyard_core::{
    container::{
        cgroup::Membership,
        oci::{Spec, Trust},
        variables::DeviceRequest,
    },
    diagnosis::explain::Explainer,
    engine::{Setup, containerd, crio, docker, toml::TomlFile},
    health::{
        burst::Bursts,
        log::{Record, Report},
    },
    import::import,
    model::policy::{HealthRules, Scheduling, Unit},
    node::checkpoint::Checkpoint,
    request::{
        admission::{Rules, admit, readmit},
        pod::PodSpec,
    },
    scheduling::trace,
};
use gpuyard_formats::{Convert, ledger::Stored};
use serde_json::{Value, from_slice};

/// A target gives nothing for an input that is refused, and panics where a rule is broken.
pub type Target = fn(&[u8]) -> Option<()>;

pub const TARGETS: [(&str, Target); 11] = [
    ("bundle", bundle),
    ("docker", docker),
    ("import", |bytes| import(&[(String::new(), from_utf8(bytes).ok()?.into())]).ok().map(drop)),
    ("ledger", ledger),
    ("library", library),
    ("log", log),
    ("nri", nri),
    ("request", request),
    ("toml", toml),
    ("trace", trace),
    ("variables", variables),
];

const SETUP: Setup<'_> = Setup { program: "/usr/bin/gpuyard-runtime", as_default: true };

fn bundle(bytes: &[u8]) -> Option<()> {
    let mut spec = Spec(from_slice(bytes).ok().filter(Value::is_object)?);
    spec.awaited_share();
    spec.strip_hook();
    spec.lead_loader();
    spec.extend_search_paths();
    let trust = Trust { unprivileged_variables: true, mounts: true, imex_requests: true };
    spec.wish(trust)?.ok().map(drop)
}

fn docker(bytes: &[u8]) -> Option<()> {
    let edited = docker::configure(Some(from_utf8(bytes).ok()?), SETUP).ok()?;
    let config = docker::parse(Some(&edited)).expect("an edit leaves a valid file");
    assert_eq!(docker::default_program(&config), Some(SETUP.program));
    docker::remove(Some(&edited), None).ok().map(drop)
}

fn ledger(bytes: &[u8]) -> Option<()> {
    let read: Checkpoint = from_slice::<Stored>(bytes).ok()?.convert();
    let written = serde_json::to_vec::<Stored>(&read.clone().convert()).expect("it can be written");
    let again: Checkpoint = from_slice::<Stored>(&written).expect("it can be read").convert();
    assert_eq!(read, again);
    Some(())
}

fn library(bytes: &[u8]) -> Option<()> {
    let mut file = tempfile::NamedTempFile::new().expect("there is a temporary folder");
    file.write_all(bytes).expect("it has room");
    let name = elf::soname(file.path())?;
    assert!(!name.contains('/') && !elf::is_32_bit(file.path()));
    Some(())
}

fn log(bytes: &[u8]) -> Option<()> {
    let mut explainer = Explainer::default();
    explainer.feed(bytes);
    explainer.finish();
    let (text, mut bursts) = (from_utf8(bytes).ok()?, Bursts::default());
    Membership::parse(text);
    let verdicts = text.lines().filter_map(Record::parse).filter_map(|record| {
        bursts.judge(&Report::parse(record.message)?, record.micros, &HealthRules::default())
    });
    (verdicts.count() > 0).then_some(())
}

/// The messages must not depend on how the socket cuts the bytes up.
fn nri(bytes: &[u8]) -> Option<()> {
    let decode = |bytes: &[u8], size| {
        let (mut decoder, mut messages) = (framing::Decoder::default(), Vec::new());
        for chunk in bytes.chunks(size) {
            decoder.input.extend(chunk);
            messages.extend(std::iter::from_fn(|| decoder.decode().ok()?));
        }
        messages
    };
    let messages = decode(bytes, usize::MAX);
    assert_eq!(messages, decode(bytes, 3));
    assert_eq!(messages, decode(&Vec::from_iter(messages.iter().flat_map(|it| it.encode())), 64));
    messages.first().map(drop)
}

/// A second admission must change nothing, since the API server may call the webhook again.
fn request(bytes: &[u8]) -> Option<()> {
    let mut object: Value = from_slice(bytes).ok()?;
    let kind = object["kind"].as_str()?.to_owned();
    let rules = Rules {
        unit: Unit::GiB,
        scheduling: &Scheduling::default(),
        serves_gpushare: true,
        constraints: &[],
        quotas: &[],
        queue: None,
        cards: None,
    };
    admit(&kind, &mut object, rules).ok()?;
    let once = object.clone();
    admit(&kind, &mut object, rules).expect("what was admitted is admitted again");
    assert_eq!(object, once);
    _ = readmit(&mut object.clone(), &once, Unit::GiB);
    serde_json::from_value::<PodSpec>(object["spec"].take()).ok()?.request(&BTreeMap::new());
    Some(())
}

fn toml(bytes: &[u8]) -> Option<()> {
    let files = [TomlFile::open("config.toml".as_ref(), Some(from_utf8(bytes).ok()?)).ok()?];
    _ = crio::configure(&files, 0, SETUP);
    let edited = containerd::Config::new(&files).configure(SETUP, true).ok()?.file;
    containerd::undo(&edited).ok().map(drop)
}

fn trace(bytes: &[u8]) -> Option<()> {
    let text = trace::decode(bytes);
    trace::nodes(&text).ok().map(drop).or(trace::pods(&text, text.contains("time")).ok().map(drop))
}

fn variables(bytes: &[u8]) -> Option<()> {
    static NODE: std::sync::LazyLock<Checkpoint> = std::sync::LazyLock::new(|| {
        let ledger = include_bytes!("../../e2e/released/0.2.0/ledger.json");
        from_slice::<Stored>(ledger).expect("a released ledger can be read").convert()
    });
    let env = from_utf8(bytes).ok()?.lines().filter_map(|line| line.split_once('=')).collect();
    DeviceRequest::from_env(&env)?.ok()?.resolve(NODE.inventory.as_ref()?).ok().map(drop)
}

/// A seed that is refused would lead the fuzzer to no code behind the first check.
#[test]
fn each_target_accepts_its_seeds() {
    for (name, target) in TARGETS {
        let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds").join(name);
        for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
            assert!(target(&std::fs::read(&path).unwrap()).is_some(), "{}", path.display());
        }
    }
}
