//! The catalogue's signs, cut into parts that one pass over the text finds.

use std::{collections::BTreeMap, sync::LazyLock};

use aho_corasick::{AhoCorasick, AhoCorasickKind};

use super::normalize;
use crate::model::cause::{self, Weight};

/// Two lengths, in normalized bytes: what `…` may stand for, and how much of an Xid's line is read.
pub(super) const GAP: usize = 200;
/// What `~` may stand for.
const SHORT_GAP: usize = 60;

pub(super) struct Signs {
    pub(super) searcher: AhoCorasick,
    /// Each pattern's part. The one pattern beyond them is the start of an Xid.
    pub(super) patterns: Vec<usize>,
    pub(super) parts: Vec<Part>,
}

/// Signs that begin alike share their first parts.
pub(super) struct Part {
    /// The part that it must follow, and how closely.
    pub(super) after: Option<(usize, usize)>,
    /// A number must not go on in the text, and a colon must be there.
    pub(super) last: Option<char>,
    /// The signs that end with it.
    pub(super) proves: Vec<Proof>,
}

#[derive(Clone, Copy)]
pub(super) struct Proof {
    /// The cause's place in the catalogue, and the sign's among the cause's.
    pub(super) sign: (usize, usize),
    pub(super) weight: Weight,
}

pub(super) static SIGNS: LazyLock<Signs> = LazyLock::new(|| {
    let (mut texts, mut patterns, mut parts) = (Vec::new(), Vec::new(), Vec::<Part>::new());
    let mut known = BTreeMap::new();
    let mut add = |form: &str, proof: Proof| {
        let mut after = None;
        for piece in form.split_inclusive(['…', '~']) {
            let text = piece.trim_end_matches(['…', '~', ' ']);
            let part = *known.entry((after, text.trim().to_owned())).or_insert_with(|| {
                for digit in if text.contains('#') { 1..=9 } else { 0..=0 } {
                    texts.push(normalize::whole(&text.replace('#', &digit.to_string())));
                    patterns.push(parts.len());
                }
                parts.push(Part { after, last: text.chars().next_back(), proves: Vec::new() });
                parts.len() - 1
            });
            match piece.chars().next_back() {
                Some('…') => after = Some((part, GAP)),
                Some('~') => after = Some((part, SHORT_GAP)),
                _ => parts[part].proves.push(proof),
            }
        }
    };
    for (at, cause) in cause::ALL.iter().enumerate() {
        // gpuyard's own messages have the id in brackets.
        let own = [&*format!("[{}]", cause.id)];
        let signs = cause.signs.iter().copied().chain([(Weight::Decides, &own[..])]);
        for (number, (weight, forms)) in signs.enumerate() {
            forms.iter().for_each(|form| add(form, Proof { sign: (at, number), weight }));
        }
    }
    texts.push(b"xid".into());
    let searcher = AhoCorasick::builder().kind(Some(AhoCorasickKind::DFA)).build(texts);
    Signs { searcher: searcher.expect("the catalogue is small"), patterns, parts }
});
