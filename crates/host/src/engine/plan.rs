//! Works out what `configure` or `remove` would change. Changes nothing.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use gpuyard_core::{
    container::oci::HOOK,
    engine::{
        NVIDIA_SHIM, RUNTIME, SHIM, Setup, containerd, crio,
        docker::{self, Backup},
        managed, marks,
        toml::{TomlFile, is_template},
    },
    model::version::Version,
};

use super::{Change, Engine, Goal, Plan, files, install, service};
use crate::{Root, programs};

struct Planner<'a> {
    root: &'a Root,
    /// Absent when removing.
    setup: Option<Setup<'a>>,
    /// False for a file that is being prepared for another machine.
    installs: bool,
    plan: Plan,
}

/// `config` is the machine's own path, and defaults to the engine's usual one.
pub fn plan(root: &Root, engine: Engine, config: Option<&Path>, goal: Goal) -> Result<Plan> {
    let engine =
        if engine == Engine::Containerd { containerd_flavour(root, config) } else { engine };
    let path = match (engine, config) {
        // Their config.toml is generated anew at each start.
        (Engine::K3s | Engine::Rke2, _) if config.is_none_or(|path| !is_template(path)) => {
            files::rancher_template(root, product(engine))
        }
        (Engine::Microk8s, Some(path)) if path.ends_with("args/containerd.toml") => {
            path.with_file_name("containerd-template.toml")
        }
        (_, Some(path)) => path.to_owned(),
        (Engine::Docker, None) => files::DOCKER.into(),
        (Engine::Crio, None) => files::CRIO_DROP_IN.into(),
        (Engine::Microk8s, None) => files::MICROK8S.into(),
        (Engine::K0s, None) => files::K0S.into(),
        (_, None) => files::CONTAINERD.into(),
    };
    if goal != Goal::Remove && engine != Engine::Docker {
        let os_release = root.read("/etc/os-release").or_else(|_| root.read("/usr/lib/os-release"));
        managed::check(
            &os_release.unwrap_or_default(),
            &path,
            &root.read_if_there(&path)?.unwrap_or_default(),
        )?;
    }
    let program = install::shim_path(root).display().to_string();
    let mut planner = Planner {
        root,
        setup: match goal {
            Goal::Configure { as_default } => Some(Setup { program: &program, as_default }),
            Goal::Remove => None,
        },
        installs: config.is_none_or(|path| {
            path.starts_with("/etc")
                || path.starts_with("/var/lib/rancher")
                || path.starts_with("/var/snap")
        }) || service::daemon(root, engine).is_some(),
        plan: Plan {
            engine,
            goal,
            config: path.clone(),
            programs: Vec::new(),
            changes: Vec::new(),
            notes: Vec::new(),
        },
    };
    match (planner.setup, planner.installs) {
        (Some(_), true) => planner.plan.programs.extend(install::shim(root)?),
        (Some(_), false) => planner
            .plan
            .notes
            .push(format!("this engine is not installed here, so {program} was not put in place")),
        (None, _) => {}
    }
    match engine {
        Engine::Docker => planner.docker(&path)?,
        Engine::Crio => planner.crio(&path)?,
        Engine::K3s | Engine::Rke2 => planner.rancher(&path)?,
        Engine::Containerd | Engine::Microk8s | Engine::K0s => planner.containerd(&path)?,
    }
    Ok(planner.plan)
}

/// These distributions bring a containerd of their own, which does not read `/etc/containerd`.
fn containerd_flavour(root: &Root, config: Option<&Path>) -> Engine {
    let folders = [
        ("/var/lib/rancher/k3s/agent", Engine::K3s),
        ("/var/lib/rancher/rke2/agent", Engine::Rke2),
        ("/var/snap/microk8s", Engine::Microk8s),
        (files::K0S, Engine::K0s),
    ];
    let found = folders.into_iter().find(|(folder, _)| {
        config.map_or_else(|| root.exists(folder), |path| path.starts_with(folder))
    });
    found.map_or(Engine::Containerd, |(_, engine)| engine)
}

fn product(engine: Engine) -> &'static str {
    if engine == Engine::Rke2 { "rke2" } else { "k3s" }
}

impl Planner<'_> {
    fn change(&mut self, path: &Path, after: Option<String>, is_backup: bool) -> Result<()> {
        let before = self.root.read_if_there(path)?;
        if before != after {
            self.plan.changes.push(Change { path: path.into(), before, after, is_backup });
        }
        Ok(())
    }

    fn alias(&mut self, name: &str) {
        let program = if self.setup.is_some() {
            install::alias(self.root, name)
        } else {
            install::without_alias(self.root, name)
        };
        self.plan.programs.extend(program.filter(|_| self.installs));
    }

    fn wrap(&mut self, default_program: Option<&str>) {
        match default_program
            .filter(|_| self.installs)
            .map(|program| install::wrapped(self.root, program))
        {
            Some(Ok(link)) => self.plan.programs.extend(link),
            Some(Err(note)) => self.plan.notes.push(note),
            None => {}
        }
    }

    /// Plans each file's undo, and returns the files as they will be.
    fn undo(
        &mut self,
        files: &[TomlFile],
        undo: fn(&TomlFile) -> Result<Option<String>>,
    ) -> Result<Vec<TomlFile>> {
        let undo_one = |file: &TomlFile| {
            let after = undo(file)?;
            let undone = TomlFile::open(&file.path, after.as_deref())
                .context("the file would not parse without gpuyard's lines")?;
            if undone.text().contains(SHIM) {
                self.plan.notes.push(format!(
                    "{} names {SHIM} on a line that lacks gpuyard's comment; take that out by hand",
                    file.path.display()
                ));
            }
            self.change(&file.path, after, false).map(|()| undone)
        };
        files.iter().map(undo_one).collect()
    }

    fn containerd(&mut self, path: &Path) -> Result<()> {
        let version = service::containerd_version(self.root)
            .filter(|_| self.plan.engine == Engine::Containerd);
        let is_from = |major, minor| {
            version.as_ref().map(|version| version.compare(&Version::new(major, minor)).is_ge())
        };
        let files = files::containerd(self.root, path, is_from(2, 2) == Some(true))?;
        let Some(setup) = self.setup else {
            return containerd::Config::new(&self.undo(&files, containerd::undo)?)
                .check_after_removal();
        };
        let configured =
            containerd::Config::new(&files).configure(setup, is_from(2, 0) == Some(false))?;
        self.wrap(containerd::Config::new(&files).default_program().map(|(_, program)| program));
        self.plan.notes.extend(configured.notes);
        self.change(&configured.file.path, Some(configured.file.text().into()), false)
    }

    /// Their own template declares the runtime as soon as NVIDIA's name for it is on the `PATH`, and a
    /// second declaration would stop containerd. Only a template that does without that is edited.
    fn rancher(&mut self, template: &Path) -> Result<()> {
        let text = self.root.read_if_there(template)?;
        if text.is_some_and(|text| {
            !text.contains(r#"template "base""#) && !text.contains(".ExtraRuntimes")
        }) {
            return self.containerd(template);
        }
        self.alias(NVIDIA_SHIM);
        let drop_in = PathBuf::from(format!(
            "/etc/rancher/{}/config.yaml.d/99-gpuyard.yaml",
            product(self.plan.engine)
        ));
        let Some(setup) = self.setup else {
            let main = drop_in.with_file_name("").with_file_name("config.yaml");
            let is_default = |path: &PathBuf| {
                self.root.read(path).is_ok_and(|text| {
                    text.lines()
                        .any(|line| line.starts_with("default-runtime") && line.contains(RUNTIME))
                })
            };
            let mut others = self
                .root
                .glob(drop_in.with_file_name("*"))
                .into_iter()
                .chain([main])
                .filter(|path| *path != drop_in);
            if !self.plan.programs.is_empty() {
                if let Some(path) = others.find(is_default) {
                    bail!(
                        "{} makes {RUNTIME} the default runtime, and the node would not start without it; take that out first",
                        path.display()
                    );
                }
                self.plan.notes.push(format!("pods that run on the {RUNTIME} runtime cannot be stopped without {NVIDIA_SHIM}; drain the node first"));
            }
            return self.change(&drop_in, None, false);
        };
        if let Some(theirs) =
            programs::find(self.root, NVIDIA_SHIM).filter(|path| !install::is_ours(self.root, path))
        {
            bail!(
                "{} is NVIDIA's, and {} will go on using it; uninstall NVIDIA's container toolkit first",
                theirs.display(),
                product(self.plan.engine)
            );
        }
        if setup.as_default {
            self.change(&drop_in, Some(format!("default-runtime: {RUNTIME}\n")), false)?;
        }
        Ok(())
    }

    fn crio(&mut self, path: &Path) -> Result<()> {
        let mut paths =
            if path.starts_with("/etc/crio") { files::crio(self.root) } else { Vec::new() };
        paths.push(path.into());
        paths.sort();
        paths.dedup();
        let files = files::open_all(self.root, &paths)?;
        let Some(setup) = self.setup else {
            return crio::check_after_removal(
                &self.undo(&files, |file| Ok(marks::undo(file.text())))?,
            );
        };
        self.wrap(crio::default_program(&files).map(|(_, program)| program));
        let file =
            crio::configure(&files, paths.partition_point(|other| other.as_path() < path), setup)?;
        self.change(&file.path, Some(file.text().into()), false)
    }

    /// Docker writes the runtime's name into each container, which never starts again without it.
    fn ensure_docker_can_let_go(&self, after: &serde_json::Value) -> Result<()> {
        let folder =
            Path::new(after["data-root"].as_str().unwrap_or("/var/lib/docker")).join("containers");
        let uses_it = |id: &str| {
            self.root
                .read(folder.join(id).join("hostconfig.json"))
                .is_ok_and(|text| text.contains(&format!(r#""Runtime":"{RUNTIME}""#)))
        };
        let ids: Vec<_> = self
            .root
            .list_where(&folder, uses_it)
            .iter()
            .map(|id| id.chars().take(12).collect::<String>())
            .collect();
        ensure!(
            ids.is_empty() || after["runtimes"][RUNTIME].is_object() || !self.installs,
            "these containers were made on the {RUNTIME} runtime and could never start again: {}; remove them first",
            ids.join(" ")
        );
        Ok(())
    }

    fn docker(&mut self, path: &Path) -> Result<()> {
        let named = |path: &Path| path.display().to_string();
        let backup_path = path.with_added_extension("gpuyard");
        let (text, backup) =
            (self.root.read_if_there(path)?, self.root.read_if_there(&backup_path)?);
        self.alias(HOOK);
        let Some(setup) = self.setup else {
            let backup = backup
                .as_deref()
                .map(Backup::parse)
                .transpose()
                .with_context(|| named(&backup_path))?;
            let after =
                docker::remove(text.as_deref(), backup.as_ref()).with_context(|| named(path))?;
            if after != text {
                self.ensure_docker_can_let_go(&docker::parse(after.as_deref())?)?;
                self.plan.notes.extend(backup.is_none().then(|| format!("{} is gone, so an {RUNTIME} runtime from before gpuyard cannot be put back", named(&backup_path))));
            }
            self.change(path, after, false)?;
            return self.change(&backup_path, None, true);
        };
        let configured = docker::configure(text.as_deref(), setup).with_context(|| named(path))?;
        self.wrap(docker::default_program(&docker::parse(text.as_deref())?));
        // A backup from before someone took our settings out by hand is of no use any more.
        if !docker::is_configured(text.as_deref()) {
            self.change(&backup_path, Some(Backup::of(text.as_deref())), true)?;
        }
        self.change(path, Some(configured), false)
    }
}
