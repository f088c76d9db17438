//! The little that the shim must understand of runc's and crun's command line.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

#[derive(Debug, Default, PartialEq)]
pub struct Invocation {
    /// Set when the command makes a container.
    pub bundle: Option<PathBuf>,
    /// Set when the command leaves the container waiting for `start`, and writes its PID there.
    pub waiting_pid_file: Option<PathBuf>,
    /// Set when the command runs one more process in a container.
    pub exec: Option<Exec>,
    /// Engines read a failure from this file.
    pub log: Option<PathBuf>,
    /// The engine keeps this runtime's state in a folder named for crun, as CRI-O does.
    pub prefers_crun: bool,
}

#[derive(Debug, PartialEq)]
pub struct Exec {
    /// How many arguments come before the command.
    pub globals: usize,
    /// The file that describes the process.
    pub process: PathBuf,
    pub container: OsString,
}

impl Exec {
    /// Engines give the process in a file, and the container last.
    fn parse(arguments: &[OsString], globals: usize) -> Option<Self> {
        let (container, options) = arguments.get(globals + 1..)?.split_last()?;
        let at = options.iter().position(|word| word == "--process" || word == "-p")?;
        let is_engines = options.first()?.as_bytes().starts_with(b"-");
        is_engines.then_some(Self {
            globals,
            process: options.get(at + 1)?.into(),
            container: container.clone(),
        })
    }
}

const GLOBALS_WITH_A_VALUE: [&str; 7] =
    ["root", "log", "log-format", "log-level", "criu", "rootless", "cgroup-manager"];

impl Invocation {
    pub fn parse(arguments: &[OsString]) -> Self {
        let (mut invocation, mut makes_a_container) = (Self::default(), None);
        let (mut words, mut is_create) = (arguments.iter().map(|word| word.as_bytes()), false);
        while let Some(word) = words.next() {
            let Some(option) = word.strip_prefix(b"--").or(word.strip_prefix(b"-")) else {
                is_create |= makes_a_container.is_none() && word == b"create";
                if !*makes_a_container
                    .get_or_insert(matches!(word, b"create" | b"run" | b"restore"))
                {
                    if word == b"exec" {
                        invocation.exec = Exec::parse(arguments, arguments.len() - words.len() - 1);
                    }
                    break;
                }
                continue;
            };
            let mut halves = option.splitn(2, |&byte| byte == b'=');
            let name = String::from_utf8_lossy(halves.next().unwrap_or_default());
            let has_value = if makes_a_container.is_some() {
                matches!(&*name, "bundle" | "b" | "pid-file")
            } else {
                GLOBALS_WITH_A_VALUE.contains(&&*name)
            };
            let value = has_value.then(|| halves.next().or_else(|| words.next())).flatten();
            match (&*name, value.map(|bytes| PathBuf::from(OsStr::from_bytes(bytes)))) {
                ("log", Some(path)) => invocation.log = Some(path),
                ("root", Some(path)) => invocation.prefers_crun = path.ends_with("crun"),
                ("bundle" | "b", Some(path)) => invocation.bundle = Some(path),
                ("pid-file", path) if is_create => invocation.waiting_pid_file = path,
                _ => {}
            }
        }
        if makes_a_container == Some(true) {
            invocation.bundle.get_or_insert(".".into());
        }
        invocation
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::seeded;

    fn parse(line: &str) -> Invocation {
        Invocation::parse(&line.split(' ').map(Into::into).collect::<Vec<_>>())
    }

    #[test]
    fn finds_the_bundle_only_where_a_container_is_made() {
        for line in [
            "create --bundle /b id",
            "--root run --systemd-cgroup run -d -b /b id",
            "-log=x create id -bundle=/b",
        ] {
            assert_eq!(parse(line).bundle, Some("/b".into()), "{line}");
        }
        assert_eq!(parse("run id").bundle, Some(".".into()));
        let expected =
            Invocation { log: Some("create".into()), prefers_crun: true, ..Invocation::default() };
        assert_eq!(parse("--root /run/crun --log create delete create"), expected);
    }

    #[test]
    fn finds_the_process_that_an_engine_adds() {
        let expected = Exec { globals: 2, process: "/p".into(), container: "id".into() };
        assert_eq!(
            parse("--root /r exec --detach --process /p --pid-file /f id").exec,
            Some(expected)
        );
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn what_a_container_executes_is_never_read(rest in "( (create|-b|--log|--bundle=x|-|--|=)){0,8}") {
            prop_assert_eq!(parse(&format!("exec id{rest}")), Invocation::default());
        }
    }
}
