//! Names the cause in text that people paste, however it was escaped, coloured or wrapped.
//!
//! The text and the catalogue's signs are both normalized to little but letters and digits, and compared so.

mod normalize;
#[cfg(test)]
mod tests;

use std::{cmp::Reverse, collections::BTreeMap, sync::LazyLock};

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use serde::Serialize;

use self::normalize::Normalizer;
use crate::{
    health::{
        log::Report,
        xid::{self, Blame},
    },
    model::{
        cause::{self, Cause, Weight},
        policy::HealthRules,
    },
};

const MAX_CAUSES: usize = 5;
/// Two lengths, in normalized bytes: what `…` may stand for, and how much of an Xid's line is read.
const GAP: usize = 200;
/// What `~` may stand for.
const SHORT_GAP: usize = 60;
const MAX_XIDS: usize = 4096;

#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Explanation {
    /// Whether the text settles it. If not, the causes are candidates.
    pub decided: bool,
    /// The likeliest first.
    pub causes: Vec<Suspect>,
    pub xids: Vec<XidCount>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Suspect {
    pub id: &'static str,
    pub meaning: &'static str,
    /// What was seen of it, where more is known than the text itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evidence: Option<String>,
    pub check: &'static str,
    pub fix: String,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct XidCount {
    pub code: u32,
    pub pci: String,
    pub count: u64,
    pub meaning: &'static str,
}

impl From<&'static Cause> for Suspect {
    fn from(&Cause { id, meaning, check, fix, .. }: &'static Cause) -> Self {
        Self { id, meaning, evidence: None, check, fix: fix.into() }
    }
}

/// Every sign of the catalogue, cut into its parts.
struct Signs {
    searcher: AhoCorasick,
    /// The signs' parts, by pattern. The last one is the start of an Xid.
    parts: Vec<Part>,
    /// How many parts there are, without the forms that `#` makes of each.
    steps: usize,
}

struct Part {
    /// Its place among all parts. The one before it in its sign has the place before.
    step: usize,
    /// How far it may be from the one before. Absent for a sign's first.
    gap: Option<usize>,
    /// This is set for a sign's last part, with the cause's place in the catalogue.
    proves: Option<(usize, Weight)>,
}

static SIGNS: LazyLock<Signs> = LazyLock::new(|| {
    let (mut patterns, mut parts, mut step) = (Vec::new(), Vec::new(), 0);
    for (at, cause) in cause::ALL.iter().enumerate() {
        // gpuyard's own messages have the id in brackets.
        let own = format!("[{}]", cause.id);
        for (weight, sign) in cause.signs.iter().copied().chain([(Weight::Decides, &*own)]) {
            let mut gap = None;
            for text in sign.split_inclusive(['…', '~']) {
                let next_gap =
                    text.ends_with('…').then_some(GAP).or(text.ends_with('~').then_some(SHORT_GAP));
                for digit in if text.contains('#') { 1..=9 } else { 0..=0 } {
                    patterns.push(normalize::whole(&text.replace('#', &digit.to_string())));
                    parts.push(Part {
                        step,
                        gap,
                        proves: next_gap.is_none().then_some((at, weight)),
                    });
                }
                (step, gap) = (step + 1, next_gap);
            }
        }
    }
    patterns.push(b"xid".into());
    let searcher = AhoCorasick::builder().kind(Some(AhoCorasickKind::DFA)).build(patterns);
    Signs { searcher: searcher.expect("the catalogue is small"), parts, steps: step }
});

/// Takes text of any length in pieces, in constant memory.
pub struct Explainer {
    normalizer: Normalizer,
    /// The end of the normalized text, which starts at `offset` in all of it.
    window: Vec<u8>,
    offset: usize,
    /// Matches that end up to here have been counted.
    searched: usize,
    /// The progress of each sign, by step: where it last ended, with all parts before it.
    ends: Vec<Option<usize>>,
    /// The proven signs, by step, so that a sign counts once however often it comes.
    proven: BTreeMap<usize, (usize, Weight)>,
    /// The blame, by device: the first error that calls for a repair, or else the first of all.
    blamed: BTreeMap<String, (bool, &'static Cause)>,
    xids: Vec<XidCount>,
}

impl Default for Explainer {
    fn default() -> Self {
        Self {
            normalizer: Normalizer::default(),
            window: Vec::new(),
            offset: 0,
            searched: 0,
            ends: vec![None; SIGNS.steps],
            proven: BTreeMap::new(),
            blamed: BTreeMap::new(),
            xids: Vec::new(),
        }
    }
}

pub fn explain(text: &str) -> Explanation {
    let mut explainer = Explainer::default();
    explainer.feed(text.as_bytes());
    explainer.finish()
}

impl Explainer {
    pub fn feed(&mut self, bytes: &[u8]) {
        self.normalizer.feed(bytes, &mut self.window);
        // An Xid needs the rest of its line, and a sign may have begun before.
        self.search(self.window.len().saturating_sub(GAP));
        let done =
            (self.searched - self.offset).saturating_sub(SIGNS.searcher.max_pattern_len() + 1);
        self.window.drain(..done);
        self.offset += done;
    }

    fn search(&mut self, up_to: usize) {
        let window = std::mem::take(&mut self.window);
        for found in SIGNS.searcher.find_overlapping_iter(&window[..up_to]) {
            let (start, end) = (self.offset + found.start(), self.offset + found.end());
            match SIGNS.parts.get(found.pattern().as_usize()) {
                _ if end <= self.searched => {}
                Some(&Part { step, gap, proves }) => {
                    let follows = |gap| {
                        self.ends[step - 1]
                            .is_some_and(|before| (before..=before + gap).contains(&start))
                    };
                    if gap.is_none_or(follows) {
                        self.ends[step] = Some(end);
                        self.proven.extend(proves.map(|proof| (step, proof)));
                    }
                }
                None => {
                    let is_switch = window[..found.start()].ends_with(b"s");
                    let rest = &window[found.end()..window.len().min(found.end() + GAP)];
                    str::from_utf8(rest)
                        .ok()
                        .and_then(|rest| normalize::report(rest, is_switch))
                        .inspect(|report| self.count(report));
                }
            }
        }
        (self.window, self.searched) = (window, self.searched.max(self.offset + up_to));
    }

    fn count(&mut self, report: &Report) {
        let (Report { code, device, .. }, known) = (report, xid::describe(report.code));
        let is_known = |xid: &&mut XidCount| xid.code == *code && xid.pci == *device;
        if let Some(xid) = self.xids.iter_mut().rev().find(is_known) {
            xid.count += 1;
        } else if self.xids.len() < MAX_XIDS {
            let meaning = if report.is_switch { "an NVSwitch error" } else { known.meaning };
            self.xids.push(XidCount { code: *code, pci: device.clone(), count: 1, meaning });
        } else {
            return;
        }
        let is_grave = report.repair(&HealthRules::default()).is_some();
        let cause = match (is_grave, report.is_switch) {
            (true, true) => &cause::NVLINK_FAILURE,
            (true, false) => xid::cause(*code),
            (false, false) if known.blame == Blame::Application => &cause::APPLICATION_XID,
            (false, _) => &cause::PASSING_XID,
        };
        if self.blamed.get(device).is_none_or(|&(was_grave, _)| is_grave && !was_grave) {
            self.blamed.insert(device.clone(), (is_grave, cause));
        }
    }

    pub fn finish(mut self) -> Explanation {
        self.search(self.window.len());
        let (mut decided, mut points, mut support) =
            (Vec::new(), BTreeMap::<_, u32>::new(), BTreeMap::<_, u32>::new());
        for (at, weight) in self.proven.into_values() {
            match weight {
                Weight::Decides => decided.push(at),
                Weight::Suggests(rank) => {
                    *points.entry(at).or_default() += 11_u32.saturating_sub(2 * rank)
                }
                Weight::Supports => *support.entry(at).or_default() += 7,
            }
        }
        let blamed = |grave: bool| {
            let causes = self.blamed.values().filter(move |(is_grave, _)| *is_grave == grave);
            causes.filter_map(|(_, cause)| cause::ALL.iter().position(|known| known.id == cause.id))
        };
        decided.extend(blamed(true));
        // A program's own Xid explains nothing else that the text complains of.
        if decided.is_empty() && points.is_empty() {
            decided.extend(blamed(false));
        }
        // A card's first grave Xid is the cause of whatever is said of it later.
        decided.sort_unstable_by_key(|at| (blamed(true).all(|first| first != *at), *at));
        decided.dedup();
        let mut candidates = Vec::from_iter(points.keys().copied());
        candidates.sort_by_key(|at| Reverse(points[at] + support.get(at).unwrap_or(&0)));
        let is_decided = !decided.is_empty() || candidates.len() == 1;
        let places = if decided.is_empty() { candidates } else { decided };
        let causes = places.into_iter().take(MAX_CAUSES).map(|at| Suspect::from(&cause::ALL[at]));
        Explanation { decided: is_decided, causes: causes.collect(), xids: self.xids }
    }
}
