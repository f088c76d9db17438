//! Official release downloads, checked against their published checksums.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{image::sha256, run::Run};

/// Unpacks an archive into `dir`, or puts a lone program there.
pub(super) fn unpack(url: &str, checksums_url: &str, dir: &Path) -> Result<()> {
    let name = url.rsplit('/').next().unwrap_or(url);
    let curl = || {
        let mut curl = Command::new("curl");
        curl.words("--fail --location --retry 2 --connect-timeout 20 --progress-bar");
        curl
    };
    let checksums = curl().arg(checksums_url).read()?;
    let expected = checksum_of(name, &checksums)
        .with_context(|| format!("{checksums_url} does not list {name}"))?;

    fs::create_dir_all(dir)?;
    let file = tempfile::NamedTempFile::new_in(dir)?.into_temp_path();
    curl().arg("--output").arg(&file).arg(url).run()?;
    let actual = sha256(&fs::read(&file)?);
    ensure!(
        actual == expected,
        "{url} has the checksum {actual}, but its project publishes {expected}"
    );
    if name.ends_with("gz") {
        return Command::new("tar")
            .arg("--no-same-owner")
            .arg("-xzf")
            .arg(&file)
            .arg("-C")
            .arg(dir)
            .run();
    }
    fs::set_permissions(&file, Permissions::from_mode(0o755))?;
    Ok(file.persist(dir.join(name))?)
}

/// The file has a bare sum, or lines as `sha256sum` writes them.
fn checksum_of<'a>(name: &str, checksums: &'a str) -> Option<&'a str> {
    checksums.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        let sum = words.next().filter(|sum| sum.len() == 64)?;
        words.next().is_none_or(|file| file.rsplit(['/', '*']).next() == Some(name)).then_some(sum)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_only_what_matches_its_checksum() {
        let (site, into) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let url = |name: &str| format!("file://{}/{name}", site.path().display());
        let attempt = |name: &str, checksums: String| {
            fs::write(site.path().join("sums"), checksums).unwrap();
            unpack(&url(name), &url("sums"), into.path())
        };
        fs::write(site.path().join("tool"), "program").unwrap();
        assert!(attempt("tool", sha256(b"another")).unwrap_err().to_string().contains("publishes"));
        assert_eq!(fs::read_dir(&into).unwrap().count(), 0);
        attempt("tool", sha256(b"program")).unwrap();
        fs::remove_file(into.path().join("tool")).unwrap();

        Command::new("tar").words("-czf tool.tgz tool").current_dir(&site).run().unwrap();
        let sum = sha256(&fs::read(site.path().join("tool.tgz")).unwrap());
        attempt("tool.tgz", format!("{}  other.tgz\n{sum} *tool.tgz\n", sha256(b""))).unwrap();
        assert_eq!(fs::read(into.path().join("tool")).unwrap(), b"program");
    }
}
