//! Man pages and shell completions, for the packages.

use std::{fs, path::Path};

use anyhow::Result;
use clap_complete::Shell;

/// Lays them out as under `/usr/share`.
pub(crate) fn write(mut command: clap::Command, dir: &Path) -> Result<()> {
    let pages = command.clone().disable_help_subcommand(true);
    for (shell, name) in [
        (Shell::Bash, "bash-completion/completions/gpuyard"),
        (Shell::Zsh, "zsh/site-functions/_gpuyard"),
        (Shell::Fish, "fish/vendor_completions.d/gpuyard.fish"),
    ] {
        fs::create_dir_all(dir.join(name).with_file_name(""))?;
        clap_complete::generate(
            shell,
            &mut command,
            "gpuyard",
            &mut fs::File::create(dir.join(name))?,
        );
    }
    fs::create_dir_all(dir.join("man/man1"))?;
    Ok(clap_mangen::generate_to(pages, dir.join("man/man1"))?)
}
