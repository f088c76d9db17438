//! Unpacks Debian packages with package lists of our own, so that the system's stay as they are.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, ensure};

use crate::run::{Run, on_path};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const LISTS_KEEP: Duration = Duration::from_secs(3600);

pub(super) struct Apt {
    state: PathBuf,
    _lock: File,
}

impl Apt {
    /// With this machine's own sources.
    pub(super) fn own(cache: &Path) -> Result<Self> {
        Self::open(&cache.join("apt/own"), None)
    }

    /// With one suite of the mirror that this machine, being Debian, uses.
    pub(super) fn debian(cache: &Path, suite: &str) -> Result<Self> {
        let targets = Self::own(cache)?
            .command("apt-get")
            .words("indextargets --format")
            .arg("$(LABEL)=$(REPO_URI)")
            .read()?;
        let mirror = targets
            .lines()
            .find_map(|line| line.strip_prefix("Debian="))
            .context("this machine is not Debian")?;
        Self::open(
            &cache.join("apt").join(suite),
            Some(format!("deb [signed-by={KEYRING}] {mirror} {suite} main non-free\n")),
        )
    }

    fn open(state: &Path, sources: Option<String>) -> Result<Self> {
        ensure!(on_path("apt-get"), "there is no apt");
        fs::create_dir_all(state.join("lists/partial"))?;
        let apt = Self { state: state.to_owned(), _lock: File::create(state.join("lock"))? };
        apt._lock.lock()?;
        if let Some(sources) = sources {
            fs::write(state.join("sources.list"), sources)?;
        }
        let updated = state.join("updated");
        let age = fs::metadata(&updated)
            .and_then(|file| file.modified())
            .ok()
            .and_then(|time| time.elapsed().ok());
        if age.is_none_or(|age| age > LISTS_KEEP) {
            // One dead third-party source must not stop us; a missing package shows later.
            if apt.command("apt-get").arg("update").read().is_ok() {
                fs::write(updated, "")?;
            }
        }
        Ok(apt)
    }

    fn command(&self, program: &str) -> Command {
        let state = self.state.display();
        let mut command = Command::new(program);
        command
            .args([format!("-oDir::State::Lists={state}/lists"), format!("-oDir::Cache={state}")])
            .env("LC_ALL", "C");
        if self.state.join("sources.list").exists() {
            command.args([
                &format!("-oDir::Etc::SourceList={state}/sources.list"),
                "-oDir::Etc::SourceParts=-",
            ]);
        }
        command
    }

    pub(super) fn pinned(&self, packages: &str, version: &str) -> Result<Vec<String>> {
        let pin = |package: &str| {
            let table = self.command("apt-cache").args(["madison", package]).read()?;
            let mut versions =
                table.lines().filter_map(|line| line.split('|').nth(1)).map(str::trim);
            let found = versions.find(|found| found.starts_with(version));
            Ok(format!(
                "{package}={}",
                found.with_context(|| format!("Debian has no {package} {version}"))?
            ))
        };
        packages.split(' ').map(pin).collect()
    }

    pub(super) fn with_missing_dependencies(&self, packages: &str) -> Result<Vec<String>> {
        let plan = self
            .command("apt-get")
            .words("install --simulate --no-install-recommends")
            .words(packages)
            .read()?;
        let missing = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
        Ok(missing.chain(packages.split(' ')).map(Into::into).collect())
    }

    pub(super) fn unpack(&self, packages: &[String], into: &Path) -> Result<()> {
        let downloads = tempfile::tempdir()?;
        self.command("apt-get").arg("download").args(packages).current_dir(&downloads).read()?;
        for package in fs::read_dir(&downloads)? {
            Command::new("dpkg-deb").arg("--extract").arg(package?.path()).arg(into).read()?;
        }
        Ok(())
    }
}
