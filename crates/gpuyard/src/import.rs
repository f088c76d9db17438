//! `gpuyard import`

use std::{
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use gpuyard_core::{
    import::{LeftOut, import},
    scheduling::trace::decode,
};
use serde_json::json;

use crate::table;

const MAX_BYTES: u64 = 4 << 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The plugin's config or ConfigMap, a ClusterPolicy, or Helm values; - is standard input
    #[arg(value_name = "FILE", default_value = "-")]
    files: Vec<PathBuf>,
    /// With yaml, what has no counterpart goes to standard error
    #[arg(short, long, value_name = "FORMAT", default_value = "yaml")]
    output: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Yaml,
    Json,
}

fn read(path: &Path) -> Result<String> {
    let (input, mut bytes): (Box<dyn Read>, _) =
        (if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) }, Vec::new());
    input.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than 4 MiB, which no such file is");
    Ok(decode(&bytes))
}

pub(crate) fn run(Args { files, output }: Args) -> Result<()> {
    let named = |path: &PathBuf| {
        let name = if path == "-" { "standard input".into() } else { path.display().to_string() };
        anyhow::Ok((name.clone(), read(path).context(name)?))
    };
    let import = import(&files.iter().map(named).collect::<Result<Vec<_>>>()?)?;
    let text = match output {
        Format::Json => format!("{:#}\n", json!(import)),
        Format::Yaml => {
            for LeftOut { setting, reason } in &import.left_out {
                eprintln!("note: {}: {}", table::plain(setting), table::plain(reason));
            }
            serde_saphyr::to_string(&import.values)?
        }
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}
