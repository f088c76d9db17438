//! What `cargo xtask dist` makes, used as its users would.

use std::process::Command;

use anyhow::Result;
use testbed::{
    build::cargo,
    cluster::{Cluster, Containerd, Options},
    dist, image,
    run::Run,
    target_dir, workspace,
};

use crate::support::{Steps, pod};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[test]
#[ignore = "makes two release builds, and needs rpmbuild"]
fn each_package_runs_a_gpu_container() -> Result<()> {
    dist::run(&dist::Options {
        repository: "unused".into(),
        kubernetes: "1.34.3".into(),
        arm: false,
    })?;
    let (out, installed) = (target_dir().join("dist"), tempfile::tempdir()?);
    let url = format!("file://{}", workspace().display());
    let mut install = Command::new(cargo()?.get_program());
    install
        .env_remove("GPUYARD_SYSROOT")
        .words("install --locked gpuyard --git")
        .arg(url)
        .arg("--root")
        .arg(installed.path())
        .current_dir("/")
        .run()?;

    let cluster = Cluster::named("test-packages")?
        .start(&Options { docker: true, ..Options::new(Containerd::V2, &["t4*2"]) })?;
    let (out, installed) = (out.display(), installed.path().display());
    for (put_in_place, program) in [
        (
            format!(
                "mkdir /opt/own; tar -xzf {out}/gpuyard-{VERSION}-linux-amd64.tar.gz -C /opt/own"
            ),
            "/opt/own/bin/gpuyard".into(),
        ),
        ("true".into(), format!("{installed}/bin/gpuyard")),
        (
            format!(
                "mkdir /opt/dpkg; dpkg --admindir /opt/dpkg --force-depends --install {out}/gpuyard_{VERSION}_amd64.deb >&2"
            ),
            "/usr/bin/gpuyard".into(),
        ),
        (
            format!(
                "rpm --install --nodeps --dbpath /opt/rpm {out}/gpuyard-{VERSION}-1.x86_64.rpm"
            ),
            "/usr/bin/gpuyard".into(),
        ),
    ] {
        let script = format!(
            "cd /; rm -f /usr/local/bin/gpuyard* /usr/bin/gpuyard*; {put_in_place}
             {program} runtime configure --engine docker --set-as-default --restart >&2
             id=$(docker create --network none --gpus all {} cuda-client); docker start --attach $id; docker rm $id >&2
             {program} runtime remove --engine docker >&2",
            image::WORKLOAD
        );
        assert_eq!(
            cluster.on_node("node1", &script)?.matches("Tesla T4").count(),
            2,
            "{put_in_place}"
        );
    }
    cluster.on_node("node1", "test -s /usr/share/man/man1/gpuyard-doctor.1; bash -n /usr/share/bash-completion/completions/gpuyard")?;

    cluster.on_node(
        "node1",
        &format!("ctr --namespace k8s.io images import {out}/gpuyard-image.tar"),
    )?;
    cluster
        .helm()
        .words("install gpuyard --create-namespace --wait")
        .arg(format!("{out}/gpuyard-{VERSION}.tgz"))
        .read()?;
    cluster.run_pod(&pod("whole", 1))?;
    cluster.end();
    Ok(())
}
