//! Names the cause in text that people paste, however it was escaped, coloured or wrapped.
//!
//! The text and the catalogue's signs are both normalized to little but letters and digits, and compared so.

mod normalize;
mod signs;
#[cfg(test)]
mod tests;

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Serialize;

use self::{
    normalize::Normalizer,
    signs::{GAP, Part, SIGNS},
};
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
/// By so many points the first candidate must lead, to be likely.
const LEAD: u32 = 4;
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
    pub confidence: Confidence,
    /// What was seen of it, where more is known than the text itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evidence: Option<String>,
    pub check: &'static str,
    pub fix: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Confidence {
    /// The text has a sign that no other cause has.
    Certain,
    /// It is the only candidate, or well ahead of the others.
    Likely,
    Possible,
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
        Self {
            id,
            meaning,
            confidence: Confidence::Certain,
            evidence: None,
            check,
            fix: fix.into(),
        }
    }
}

/// Takes text of any length in pieces, in constant memory.
pub struct Explainer {
    normalizer: Normalizer,
    /// The end of the normalized text, which starts at `offset` in all of it.
    window: Vec<u8>,
    offset: usize,
    /// Matches that end up to here have been counted.
    searched: usize,
    /// Where each part of a sign last ended, with all parts before it.
    ends: Vec<Option<usize>>,
    /// The proven signs, so that each counts once however often it comes.
    proven: BTreeMap<(usize, usize), Weight>,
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
            ends: vec![None; SIGNS.parts.len()],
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
        self.normalizer.forget(done);
        self.offset += done;
    }

    fn search(&mut self, up_to: usize) {
        let window = std::mem::take(&mut self.window);
        for found in SIGNS.searcher.find_overlapping_iter(&window[..up_to]) {
            let (start, end) = (self.offset + found.start(), self.offset + found.end());
            match SIGNS.patterns.get(found.pattern().as_usize()) {
                _ if end <= self.searched => {}
                Some(&at) => {
                    let Part { after, last, proves } = &SIGNS.parts[at];
                    let follows = |(part, gap): (usize, usize)| {
                        self.ends[part].is_some_and(|it| (it..=it + gap).contains(&start))
                    };
                    let stops = || self.normalizer.stops_at(found.end());
                    let is_whole = || match (last, window.get(found.end())) {
                        (Some(':'), _) | (Some('0'..='9'), Some(b'0'..=b'9')) => stops(),
                        _ => true,
                    };
                    if after.is_none_or(follows) && is_whole() {
                        self.ends[at] = Some(end);
                        self.proven.extend(proves.iter().map(|it| (it.sign, it.weight)));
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
        for ((at, _), weight) in self.proven {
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
        // The signs of an unknown error are general, and count only where no cause is known.
        let unknown = cause::ALL.iter().position(|it| it.id == cause::GPU_ERROR_UNKNOWN.id);
        let unknown = unknown.filter(|at| points.remove(at).is_some());
        // A program's own Xid explains nothing else that the text complains of.
        if decided.is_empty() && points.is_empty() && unknown.is_none() {
            decided.extend(blamed(false));
        }
        // A card's first grave Xid is the cause of whatever is said of it later.
        decided.sort_unstable_by_key(|at| (blamed(true).all(|first| first != *at), *at));
        decided.dedup();
        let is_decided = !decided.is_empty();
        let ranked = match is_decided {
            true => Vec::from_iter(decided.into_iter().map(|at| (at, Confidence::Certain))),
            false => {
                points.iter_mut().for_each(|(at, sum)| *sum += support.get(at).unwrap_or(&0));
                rank(points, unknown)
            }
        };
        let suspect = |(at, confidence)| Suspect { confidence, ..Suspect::from(&cause::ALL[at]) };
        let causes = ranked.into_iter().take(MAX_CAUSES).map(suspect).collect();
        Explanation { decided: is_decided, causes, xids: self.xids }
    }
}

/// Takes each candidate's points. An `unknown` error leads where every known cause is a long shot.
fn rank(points: BTreeMap<usize, u32>, unknown: Option<usize>) -> Vec<(usize, Confidence)> {
    const LONG_SHOT: u32 = 5;
    let mut all = Vec::from_iter(points);
    all.sort_by_key(|&(_, points)| Reverse(points));
    let [best, second] = [0, 1].map(|place| all.get(place).map_or(0, |it| it.1));
    let mut ranked = Vec::from_iter(all.iter().map(|&(at, _)| (at, Confidence::Possible)));
    match unknown {
        Some(at) if best <= LONG_SHOT => ranked.insert(0, (at, Confidence::Possible)),
        _ if best > LONG_SHOT && best >= second + LEAD => ranked[0].1 = Confidence::Likely,
        _ => {}
    }
    ranked
}
