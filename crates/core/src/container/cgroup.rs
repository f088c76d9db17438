//! Whose a process is, by the text of its `/proc/PID/cgroup`.

use crate::model::id::PodUid;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Membership {
    pub pod_uid: Option<PodUid>,
    pub container_id: Option<String>,
    /// The container's own cgroup, on a machine that has only cgroup v2.
    pub unified_path: Option<String>,
}

impl Membership {
    /// The outermost names count, since a container may make cgroups of any name within its own.
    pub fn parse(text: &str) -> Self {
        let paths = text.lines().filter_map(|line| line.splitn(3, ':').nth(2));
        let mut membership = Self::default();
        for path in paths {
            let mut end = 0;
            for part in path.split_inclusive('/') {
                end += part.len();
                let name = part
                    .trim_end_matches('/')
                    .trim_end_matches(".slice")
                    .trim_end_matches(".scope");
                let id = name.rsplit(['-', ':']).next().filter(|id| id.len() == 64 && is_hex(id));
                // systemd's names have `_` for `-`.
                let uid = name
                    .rsplit_once("pod")
                    .and_then(|(_, uid)| uid.get(..36))
                    .map(|uid| uid.replace('_', "-"));
                membership.pod_uid = membership
                    .pod_uid
                    .or(uid.filter(|uid| is_hex(&uid.replace('-', ""))).map(Into::into));
                if let Some(id) = id {
                    let is_unified = text.lines().count() == 1
                        && text.starts_with("0::")
                        && !path.contains("/../");
                    membership.unified_path =
                        is_unified.then(|| path[..end].trim_end_matches('/').into());
                    return Self { container_id: Some(id.into()), ..membership };
                }
            }
        }
        membership
    }
}

/// Whether the process is one of that container's own. CRI-O's monitor has its id too.
pub fn is_in_container(text: &str, id: &str) -> bool {
    Membership::parse(text).container_id.as_deref() == Some(id)
        && !text.contains(&format!("conmon-{id}"))
}

/// The files below `/sys/fs/cgroup` through which another process joins these cgroups.
pub fn procs_files(text: &str) -> impl Iterator<Item = String> {
    let is_hybrid = text.lines().count() > 1;
    text.lines().filter_map(move |line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let hierarchy = match controllers {
            "" if is_hybrid => "unified",
            _ => controllers.trim_start_matches("name="),
        };
        Some(format!("{hierarchy}{path}/cgroup.procs"))
    })
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::seeded;

    const UID: &str = "0f3c1a52-7b1e-4c7e-9d55-1b2f6c8e9a01";

    #[test]
    fn reads_the_names_of_both_cgroup_drivers() {
        let (id, slice) = ("ab".repeat(32), UID.replace('-', "_"));
        let own = format!(
            "/kubepods.slice/kubepods-burstable-pod{slice}.slice/cri-containerd-{id}.scope"
        );
        let expected = |path| Membership {
            pod_uid: Some(UID.into()),
            container_id: Some(id.clone()),
            unified_path: path,
        };
        assert_eq!(
            Membership::parse(&format!("0::{own}/{}\n", "cd".repeat(32))),
            expected(Some(own))
        );
        assert_eq!(
            Membership::parse(&format!(
                "9:name=systemd:/\n5:devices:/kubepods/pod{UID}/{id}\n0::/\n"
            )),
            expected(None)
        );
        assert_eq!(Membership::parse("0::/user.slice/podman-1.scope\n"), Membership::default());
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn a_pods_uid_is_never_made_up(text in "(0::|/|pod|é|-|[0-9a-f]{9}|\n){0,30}") {
            prop_assert!(Membership::parse(&text).pod_uid.is_none_or(|uid| text.contains(&*uid)));
        }
    }

    #[test]
    fn crios_monitor_is_not_in_its_container() {
        let id = "ab".repeat(32);
        let is_in = |scope| is_in_container(&format!("0::/kubepods.slice/{scope}"), &id);
        assert!(
            is_in(format!("crio-{id}.scope/container"))
                && !is_in(format!("crio-conmon-{id}.scope"))
        );
    }

    #[test]
    fn each_hierarchy_has_its_file() {
        assert!(procs_files("0::/a.service").eq(["/a.service/cgroup.procs"]));
        let hybrid =
            ["cpu,cpuacct/a", "systemd/b", "unified/c"].map(|it| format!("{it}/cgroup.procs"));
        assert!(procs_files("3:cpu,cpuacct:/a\n1:name=systemd:/b\n0::/c").eq(hybrid));
    }
}
