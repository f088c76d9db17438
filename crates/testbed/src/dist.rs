//! `cargo xtask dist`: all that is handed to users.

use std::{fs, os::unix::fs::symlink, path::Path, process::Command};

use anyhow::{Result, ensure};

use crate::{
    arm,
    build::{Profile, build},
    cluster::chart,
    image,
    run::{Run, on_path},
    step, target_dir, tools, workspace,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const SUMMARY: &str = "NVIDIA GPUs on Kubernetes, in one binary";
const MAX_IMAGE_BYTES: usize = 40_000_000;
/// Not NVIDIA's names, which would conflict with its packages.
const OTHER_NAMES: [&str; 3] = ["gpuyard-runtime", "kubectl-gpuyard", "kubectl-inspect-gpushare"];

#[derive(clap::Args)]
pub struct Options {
    /// Where the plain manifest finds the image
    #[arg(long, default_value = "gpuyard.local/gpuyard")]
    pub repository: String,
    /// The version of the cluster that the plain manifest is for
    #[arg(long, value_name = "X.Y.Z", default_value = "1.34.3")]
    pub kubernetes: String,
    /// Build for 64-bit Arm too, which doubles the time
    #[arg(long)]
    pub arm: bool,
}

pub fn run(options: &Options) -> Result<()> {
    for (program, package) in [("dpkg-deb", "dpkg"), ("rpmbuild", "rpm")] {
        ensure!(on_path(program), "the packages need `{program}`; install {package}");
    }
    let (built, out) = (build(Profile::Dist)?, target_dir().join("dist"));
    let mut images = vec![image::agent(&built)?];
    pack(&built.gpuyard, &built.gpuyard, ["amd64", "x86_64"], &out)?;
    if options.arm {
        let gpuyard = arm::build()?;
        images.push(image::agent_for_arm(&gpuyard)?);
        pack(&gpuyard, &built.gpuyard, ["arm64", "aarch64"], &out)?;
    }
    let image = image::archive(&images)?;
    ensure!(
        image.len() < images.len() * MAX_IMAGE_BYTES,
        "the image has grown to {} bytes",
        image.len()
    );
    fs::write(out.join("gpuyard-image.tar"), image)?;
    Command::new(tools::HELM.program("helm")?)
        .arg("package")
        .arg(chart())
        .arg("--destination")
        .arg(&out)
        .read()?;
    fs::write(out.join("gpuyard.yaml"), manifest(options)?)?;
    step(format!("the packages are in {}", out.display()));
    Ok(())
}

/// `native` is a binary that runs here. The processor has one name with Debian, and another with RPM.
fn pack(gpuyard: &Path, native: &Path, [name, rpms_name]: [&str; 2], out: &Path) -> Result<()> {
    step(format!("packing for {name}"));
    let scratch = tempfile::tempdir()?;
    let usr = scratch.path().join("root/usr");
    fs::create_dir_all(usr.join("bin"))?;
    fs::create_dir_all(usr.join("share/doc/gpuyard"))?;
    fs::copy(gpuyard, usr.join("bin/gpuyard"))?;
    OTHER_NAMES.iter().try_for_each(|name| symlink("gpuyard", usr.join("bin").join(name)))?;
    fs::copy(workspace().join("LICENSE"), usr.join("share/doc/gpuyard/LICENSE"))?;
    Command::new(native).arg("manuals").arg(usr.join("share")).run()?;

    Command::new("tar")
        .words("--sort name --owner 0 --group 0 -czf")
        .arg(out.join(format!("gpuyard-{VERSION}-linux-{name}.tar.gz")))
        .words("bin share")
        .current_dir(&usr)
        .run()?;
    rpm(scratch.path(), rpms_name, out)?;
    deb(&scratch.path().join("root"), name, out)
}

/// Without the policy: kubectl refuses an object whose CRD comes in the same file.
pub fn manifest(Options { repository, kubernetes, .. }: &Options) -> Result<String> {
    let rendered = Command::new(tools::HELM.program("helm")?)
        .words("template gpuyard --namespace gpuyard --include-crds")
        .arg(chart())
        .args([
            "--kube-version",
            kubernetes,
            "--set-string",
            &format!("image.repository={repository}"),
        ])
        .read()?;
    let namespace = "apiVersion: v1\nkind: Namespace\nmetadata:\n  name: gpuyard\n  labels:\n    pod-security.kubernetes.io/enforce: privileged";
    let objects = rendered
        .trim_start_matches("---\n")
        .split("\n---\n")
        .filter(|object| !object.contains("\nkind: GpuPolicy\n"));
    Ok(Vec::from_iter([namespace].into_iter().chain(objects)).join("\n---\n") + "\n")
}

fn deb(root: &Path, architecture: &str, out: &Path) -> Result<()> {
    // Debian's zsh looks elsewhere.
    fs::rename(
        root.join("usr/share/zsh/site-functions"),
        root.join("usr/share/zsh/vendor-completions"),
    )?;
    fs::create_dir(root.join("DEBIAN"))?;
    let control = format!(
        "Package: gpuyard\nVersion: {VERSION}\nArchitecture: {architecture}\nMaintainer: The gpuyard project\nDepends: libc6 (>= 2.17), libgcc-s1 | libgcc1\nSection: admin\nPriority: optional\nDescription: {SUMMARY}\n"
    );
    fs::write(root.join("DEBIAN/control"), control)?;
    Command::new("dpkg-deb")
        .words("--root-owner-group -Zxz --build")
        .args([root, out])
        .read()
        .map(drop)
}

fn rpm(scratch: &Path, architecture: &str, out: &Path) -> Result<()> {
    let (top, out) = (scratch.display(), out.display());
    let spec = format!(
        "%global _topdir {top}/rpm\n%global _rpmdir {out}\n%global _build_id_links none\n%global __os_install_post %{{nil}}\n\
         %global _rpmfilename %%{{NAME}}-%%{{VERSION}}-%%{{RELEASE}}.%%{{ARCH}}.rpm\n\
         Name: gpuyard\nVersion: {VERSION}\nRelease: 1\nSummary: {SUMMARY}\nLicense: Apache-2.0\n\
         %description\n{SUMMARY}.\n%install\ncp -a '{top}/root/usr' %{{buildroot}}\n\
         %files\n/usr/bin/*\n/usr/share/doc/gpuyard\n/usr/share/*/*/*gpuyard*\n"
    );
    fs::write(scratch.join("gpuyard.spec"), spec)?;
    Command::new("rpmbuild")
        .args(["-bb", "--target", architecture])
        .arg(scratch.join("gpuyard.spec"))
        .read()
        .map(drop)
}
