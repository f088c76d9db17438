//! Lists of nodes and pods, in the CSV format of Alibaba's 2023 GPU trace.

use anyhow::{Context, Result, bail, ensure};
use csv::{ReaderBuilder, StringRecord, Trim};

use super::capacity::FreeCapacity;
use crate::{
    model::{allocation::Steps, device::Device, mig::InstanceRequest, units::Mib},
    request::{Memory, Part, Request, Selector, ShareRequest},
};

const MAX_CARDS: u64 = 64;
/// Kubernetes supports 5,000 nodes and 150,000 pods.
const MAX_NODES: usize = 20_000;
const MAX_PODS: usize = 250_000;
const MAX_LINE_BYTES: usize = 64 << 10;
/// A name in Kubernetes is no longer.
const MAX_FIELD_BYTES: usize = 253;
const MAX_MODELS: usize = 16;

#[derive(Debug, Clone)]
pub struct Node {
    pub name: String,
    pub capacity: FreeCapacity,
}

#[derive(Debug, Clone)]
pub struct Pod {
    pub name: String,
    pub request: Request,
    /// Thousandths of a card, in all.
    pub gpu_milli: u64,
    pub is_movable: bool,
    /// When it arrives and when it ends, in seconds. Only a timeline has this.
    pub life: Option<(f64, f64)>,
}

struct Row<'a> {
    header: &'a [String],
    record: &'a StringRecord,
}

impl Row<'_> {
    fn text(&self, column: &str) -> &str {
        self.header
            .iter()
            .position(|name| name == column)
            .and_then(|at| self.record.get(at))
            .unwrap_or_default()
    }

    fn name(&self, column: &str) -> Result<&str> {
        let text = self.text(column);
        ensure!(text.len() <= MAX_FIELD_BYTES, "{column} is longer than {MAX_FIELD_BYTES} bytes");
        Ok(text)
    }

    fn is_movable(&self) -> Result<bool> {
        match &*self.text("movable").to_lowercase() {
            "" | "true" => Ok(true),
            "false" => Ok(false),
            _ => Ok(self.number("movable", 1)? == 1),
        }
    }

    /// A pod with no `deletion_time` never ends.
    fn life(&self) -> Result<(f64, f64)> {
        let seconds = |column| {
            let text = self.text(column);
            // A comma before three digits might separate thousands.
            let is_clear = text.split_once(',').is_none_or(|(_, fraction)| fraction.len() != 3);
            let seconds = text.replace(',', ".").parse::<f64>().ok();
            seconds.filter(|it| is_clear && (0.0..1e15).contains(it)).with_context(|| {
                format!("{column} is {text:?}, but must be a number of seconds, such as 1200.5")
            })
        };
        let start = seconds("creation_time")?;
        let end = if self.text("deletion_time").is_empty() {
            f64::INFINITY
        } else {
            seconds("deletion_time")?
        };
        ensure!(start <= end, "deletion_time is before creation_time");
        Ok((start, end))
    }

    fn number(&self, column: &str, max: u64) -> Result<u64> {
        let text = self.text(column);
        // Spreadsheets and data frames add a fraction of one or two zeroes. Three might be thousands.
        let whole = [".0", ",0", ".00", ",00"]
            .iter()
            .find_map(|zeroes| text.strip_suffix(zeroes))
            .unwrap_or(text);
        let number = whole.parse().ok().filter(|&number| number <= max);
        number.with_context(|| format!("{column} is {text:?}, but must be a whole number from 0 to {max}, with no separators"))
    }
}

/// Spreadsheets save "Unicode text" as UTF-16.
pub fn decode(bytes: &[u8]) -> String {
    let unit = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes).into_owned(),
    };
    String::from_utf16_lossy(&Vec::from_iter(bytes.as_chunks().0.iter().copied().map(unit)))
}

/// Whether a spreadsheet has added the row. A name that Kubernetes would take may be a real one, so its figures must tell too.
fn is_summary(name: &str, is_sum: bool) -> bool {
    const WORDS: [&str; 6] = ["total", "totals", "subtotal", "sum", "average", "mean"];
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-._".contains(c);
    let has_word = name.to_lowercase().split([' ', ':', '(']).any(|it| WORDS.contains(&it));
    match name.chars().all(is_plain) {
        true => is_sum && (has_word || name.is_empty()),
        false => is_sum || has_word,
    }
}

/// The header is the first line that has the columns, under whichever separator.
fn rows<T>(
    text: &str,
    columns: &[&str],
    max: usize,
    mut read: impl FnMut(&Row<'_>) -> Result<T>,
) -> Result<Vec<T>> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    if let Some(at) = text.lines().position(|line| line.len() > MAX_LINE_BYTES) {
        bail!("line {} is longer than 64 KiB; is this a CSV file?", at + 1);
    }
    let reader = |separator| {
        ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .trim(Trim::All)
            .delimiter(separator)
            .from_reader(text.as_bytes())
    };
    let names = |record: &StringRecord| {
        Vec::from_iter(
            record.iter().map(|name| name.trim().to_lowercase().replace([' ', '-'], "_")),
        )
    };
    for separator in *b",;\t|" {
        let mut records = reader(separator).into_records();
        let has_columns = |header: &Vec<String>| {
            columns.iter().all(|column| header.iter().any(|name| name == column))
        };
        let Some(header) =
            records.by_ref().take(20).flatten().map(|record| names(&record)).find(has_columns)
        else {
            continue;
        };
        let (mut all, mut sums) = (Vec::new(), [0_u64; 3]);
        for record in records {
            let record = record?;
            let row = Row { header: &header, record: &record };
            let figures = [1, 2, 3].map(|at| row.number(columns[at], 1 << 40).unwrap_or(0));
            // A second row may simply be like the first.
            let name = row.text(columns[0]);
            let is_sum = figures == sums
                && (all.len() > 1 || (all.len() == 1 && name.to_lowercase().contains("total")));
            let is_data = record.iter().any(|field| !field.is_empty()) && names(&record) != header;
            if is_data && !record[0].starts_with("```") && !is_summary(name, is_sum) {
                sums = [0, 1, 2].map(|at| sums[at] + figures[at]);
                let line = record.position().map_or(0, csv::Position::line);
                ensure!(
                    record.iter().skip(header.len()).all(str::is_empty),
                    "line {line} has more fields than the header"
                );
                ensure!(all.len() < max, "it has more than {max} rows; replay a part of it");
                all.push(read(&row).with_context(|| format!("line {line}"))?);
            }
        }
        return Ok(all);
    }
    bail!("it has no header with the columns {}", columns.join(", "))
}

/// Bracketed, since a selector matches any part of a name, and the trace means the whole.
fn model(name: &str) -> String {
    format!("<{}>", name.trim().to_lowercase())
}

impl Node {
    pub fn has_no_model(&self) -> bool {
        self.capacity.devices.iter().all(|card| *card.model == model(""))
    }
}

pub fn nodes(text: &str) -> Result<Vec<Node>> {
    rows(text, &["sn", "cpu_milli", "memory_mib", "gpu"], MAX_NODES, |row| {
        let model = model(row.name("model")?);
        let card = |index: u64| Device::card(index.to_string().into(), &model, Mib(1000));
        let cards = Vec::from_iter((0..row.number("gpu", MAX_CARDS)?).map(card));
        let capacity = FreeCapacity {
            cpu_milli: row.number("cpu_milli", 1 << 40)?,
            ram_mib: row.number("memory_mib", 1 << 40)?,
            ..FreeCapacity::new(&cards, &[])
        };
        Ok(Node { name: row.name("sn")?.into(), capacity })
    })
}

pub fn pods(text: &str, is_timeline: bool) -> Result<Vec<Pod>> {
    let columns = [
        "name",
        "cpu_milli",
        "memory_mib",
        "num_gpu",
        "gpu_milli",
        "creation_time",
        "deletion_time",
    ];
    rows(text, &columns[..if is_timeline { 7 } else { 5 }], MAX_PODS, |row| {
        let cards = row.number("num_gpu", MAX_CARDS)? as u32;
        let profile = Some(row.name("mig")?.trim().to_lowercase())
            .filter(|name| cards > 0 && !name.is_empty() && name != "nan");
        let profile = profile.map(|name| name.parse().map_err(anyhow::Error::msg)).transpose()?;
        let milli =
            if cards == 0 || profile.is_some() { 0 } else { row.number("gpu_milli", 1000)? };
        ensure!(
            cards == 0 || milli > 0 || profile.is_some(),
            "num_gpu is {cards}, but gpu_milli is 0; write 1000 for whole cards"
        );
        let part = Part {
            share: ShareRequest {
                cards,
                memory: profile.map_or(Memory::Milli(milli), |it| {
                    Memory::Instance(InstanceRequest::Profile(it))
                }),
                compute: 0,
            },
            steps: Steps { first: 0, last: 0 },
        };
        let models = row
            .name("gpu_spec")?
            .split('|')
            .filter(|name| !name.trim().is_empty() && !name.eq_ignore_ascii_case("nan"));
        ensure!(
            models.clone().count() <= MAX_MODELS,
            "gpu_spec names more than {MAX_MODELS} models"
        );
        let request = Request {
            cpu_milli: row.number("cpu_milli", 1 << 40)?,
            ram_mib: row.number("memory_mib", 1 << 40)?,
            whole: if milli == 1000 { cards } else { 0 },
            parts: Vec::from_iter(
                (profile.is_some() || (1..1000).contains(&milli)).then_some(part),
            ),
            selector: Selector { models: models.map(model).collect(), ..Selector::default() },
        };
        Ok(Pod {
            name: row.name("name")?.into(),
            request,
            gpu_milli: milli * u64::from(cards),
            is_movable: row.is_movable()?,
            life: is_timeline.then(|| row.life()).transpose()?,
        })
    })
}

/// The FGD paper's method: shuffles, then draws more pods, or drops some, until they ask for `target_milli`.
pub fn inflate(mut pods: Vec<Pod>, target_milli: u64, seed: u64) -> Result<Vec<Pod>> {
    let mut random = fastrand::Rng::with_seed(seed);
    random.shuffle(&mut pods);
    let (originals, mut asked) = (pods.len(), pods.iter().map(|pod| pod.gpu_milli).sum::<u64>());
    ensure!(asked > 0, "no pod asks for a GPU, so there is nothing to inflate");
    if asked > target_milli {
        while let Some(dropped) = pods.pop_if(|_| asked > target_milli) {
            asked -= dropped.gpu_milli;
        }
        return Ok(pods);
    }
    loop {
        let drawn = &pods[random.usize(..originals)];
        asked += drawn.gpu_milli;
        if asked > target_milli {
            return Ok(pods);
        }
        ensure!(pods.len() < MAX_PODS, "that would take more than {MAX_PODS} pods; inflate less");
        pods.push(Pod { name: format!("{}-copy-{}", drawn.name, pods.len()), ..drawn.clone() });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::seeded;

    const PODS: &str = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\na,1000,64,1,460,T4|P100\nb,1,1,2,1000,\nc,1,1,0,0,\n";

    fn requests(text: &str) -> Vec<Request> {
        pods(text, false).unwrap().into_iter().map(|pod| pod.request).collect()
    }

    #[test]
    fn reads_a_list_however_it_was_saved() {
        let clean = requests(PODS);
        assert_eq!(
            (clean[0].parts[0].share.memory, clean[0].selector.models.len(), clean[1].whole),
            (Memory::Milli(460), 2, 2)
        );
        let saved = format!("\u{feff}Our pods\n\n{PODS};;;\n")
            .replace(',', "; ")
            .replace('\n', "\r\n")
            .replace("gpu_milli", "GPU Milli")
            .replace("460", "460.0");
        assert_eq!(requests(&saved), clean);
    }

    #[test]
    fn an_ambiguous_number_is_refused_with_its_line() {
        let error = pods(&PODS.replace("a,1000", "a,1.000"), false).unwrap_err();
        assert!(format!("{error:#}").starts_with("line 2: cpu_milli is \"1.000\""), "{error:#}");
        let start = |time: &str| {
            let text = format!(
                "name;cpu_milli;memory_mib;num_gpu;gpu_milli;creation_time;deletion_time\na;1;1;1;1;{time};\n"
            );
            pods(&text, true).is_ok()
        };
        assert_eq!(["1,5", "1.000", "1,000"].map(start), [true, true, false]);
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn inflation_ends_just_short_of_its_target(target in 0..50_000_u64, seed: u64) {
            let asked: u64 = inflate(pods(PODS, false).unwrap(), target, seed).unwrap().iter().map(|pod| pod.gpu_milli).sum();
            prop_assert!(asked <= target && target - asked < 2000);
        }

        #[test]
        fn a_damaged_list_never_gains_pods(at in 0..PODS.len(), byte in 0..128_u8) {
            let mut bytes = PODS.as_bytes().to_vec();
            bytes[at] = byte;
            prop_assert!(pods(str::from_utf8(&bytes).unwrap(), false).map_or(true, |pods| pods.len() <= 3));
        }
    }

    #[test]
    fn a_list_past_a_limit_is_refused() {
        let header = "sn,cpu_milli,memory_mib,gpu,name,num_gpu,gpu_milli,gpu_spec\n";
        let row = |name: &str, models: &str| format!("{name},1,1,1,{name},1,1,{models}\n");
        assert_eq!(
            nodes(&(header.to_owned() + &row("a", "").repeat(MAX_NODES))).unwrap().len(),
            MAX_NODES
        );
        for (rows, complaint) in [
            (row("a", "").repeat(MAX_NODES + 1), "more than 20000 rows"),
            (row(&"a".repeat(254), ""), "longer than 253 bytes"),
            (row("a", &",".repeat(70_000)), "line 2 is longer than 64 KiB"),
            (row("a", &"T4|".repeat(17)), "more than 16 models"),
        ] {
            let text = header.to_owned() + &rows;
            let error = nodes(&text).and_then(|_| pods(&text, false)).unwrap_err();
            assert!(format!("{error:#}").contains(complaint), "{error:#}");
        }
    }

    #[test]
    fn a_spreadsheets_sums_are_no_nodes() {
        let count = |last: &str| {
            nodes(&format!("sn,cpu_milli,memory_mib,gpu\na,1,1,4\nb,1,1,4\n{last}")).unwrap().len()
        };
        assert_eq!(
            [
                "Total,2,2,8",
                "Grand total:,2,2,800",
                ",2,2,8",
                "Average,1,1,4.5",
                "Итого,2,2,8",
                "total,2,2,8",
                "```"
            ]
            .map(count),
            [2; 7]
        );
        assert_eq!(["total-1,2,2,8", "c,2,2,8", "sum,1,1,4"].map(count), [3; 3]);
    }
}
