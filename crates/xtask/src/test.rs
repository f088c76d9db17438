//! `cargo xtask test`: format, lints, then each tier of tests, cheapest first.

use std::{process::Command, thread::available_parallelism};

use anyhow::Result;
use testbed::{build::cargo, run::Run, step, target_dir, tools, workspace};

const PYTHON_SOURCES: [&str; 2] = ["crates/kit/src", "crates/e2e/tests/machine"];

pub(crate) fn run() -> Result<()> {
    step("format and lints");
    cargo()?.words("fmt --all --check").run()?;
    cargo()?
        .words("clippy --locked --workspace --all-targets --test cluster -- --deny warnings")
        .run()?;
    Command::new(tools::HELM.program("helm")?)
        .words("lint --strict charts/gpuyard")
        .current_dir(workspace())
        .run()?;
    let python = tools::PYTHON.fetch()?;
    for check in ["check", "format --check"] {
        Command::new(python.join("bin/ruff"))
            .words(check)
            .arg("--no-cache")
            .args(PYTHON_SOURCES)
            .current_dir(workspace())
            .run()?;
    }
    let mut mypy = Command::new("python3");
    mypy.words("-m mypy --strict --ignore-missing-imports --cache-dir")
        .arg(target_dir().join("mypy"))
        .args(PYTHON_SOURCES);
    mypy.env("PYTHONPATH", python).current_dir(workspace()).run()?;
    let types = "--noEmit --strict --allowJs --checkJs --target es2023 --module es2022 crates/gpuyard/src/ui/page.js";
    for (program, arguments) in [("tsc", types), ("eslint", "--max-warnings 0 crates")] {
        let mut check = Command::new(tools::WEB.program(program)?);
        check.env("NODE_PATH", tools::WEB.fetch()?.join("node_modules"));
        check.words(arguments).current_dir(workspace()).run()?;
    }

    step("unit tests, and the binary on simulated machines");
    cargo()?.words("test --locked --workspace").run()?;
    step("cluster tests");
    // Each spends much of its time waiting, so one more than the cores keeps them all busy.
    let threads = available_parallelism()?.get() + 1;
    cargo()?
        .words(&format!("test --locked --workspace --test cluster -- --test-threads {threads}"))
        .run()
}
