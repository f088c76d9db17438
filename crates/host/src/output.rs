//! Writes to a path that the user has named for a command's output.

use std::{
    fs::{self, File, Metadata},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::{Path, absolute},
};

use anyhow::{Context, Result};

use crate::Root;

/// A regular file is replaced in one step, and has `mode` if it is new. A pipe or a device is written through.
pub fn write(path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    // The shell may have put a file behind /dev/stdout, and goes on writing to that very one.
    let is = |stream: &str, found: &Metadata| {
        fs::metadata(stream).is_ok_and(|own| (own.dev(), own.ino()) == (found.dev(), found.ino()))
    };
    let written = match fs::metadata(path) {
        Ok(found) if is("/dev/stdout", &found) => io::stdout().write_all(contents),
        Ok(found) if is("/dev/stderr", &found) => io::stderr().write_all(contents),
        Ok(found) if !found.is_file() => {
            File::options().write(true).open(path).and_then(|mut file| file.write_all(contents))
        }
        _ => return Root::this_machine().write_with_mode(absolute(path)?, contents, mode),
    };
    written.with_context(|| format!("cannot write {}", path.display()))
}
