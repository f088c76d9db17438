//! Normalizes text to its small letters, digits and `,[]!`. That undoes quoting, wrapping and UTF-16 at
//! once; only colour codes and escapes, which have letters of their own, need a look.

use crate::health::{log::Report, xid};

#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Text,
    /// The text is after one or more backslashes.
    Backslash,
    /// The digits that are still to come, their base, and the value so far.
    Number(u8, u32, u32),
    /// The text is after ESC, however that was spelt.
    Escape,
    Colour,
    Caret,
    /// The text is after `&`, with the number of letters since.
    Entity(u8),
}

#[derive(Debug, Default)]
pub(super) struct Normalizer {
    state: State,
    /// The places in the output where a colon was left out, or anything after a digit, in order.
    stops: Vec<usize>,
}

/// What each byte of plain text becomes: itself, nothing, or the start of something else.
const KEPT: [u8; 256] = {
    let (mut table, mut byte) = ([0; 256], 0_u8);
    while byte < 128 {
        table[byte as usize] = match byte {
            b'\\' | b'^' | b'&' | 0x1b => SPECIAL,
            _ if byte.is_ascii_alphanumeric() || matches!(byte, b',' | b'[' | b']' | b'!') => {
                byte.to_ascii_lowercase()
            }
            _ => 0,
        };
        byte += 1;
    }
    table
};
const SPECIAL: u8 = 1;
const ENTITIES: [&[u8]; 9] =
    [b"quot", b"apos", b"amp", b"lt", b"gt", b"nbsp", b"34", b"39", b"x27"];

pub(super) fn whole(text: &str) -> Vec<u8> {
    let mut normalized = Vec::new();
    Normalizer::default().feed(text.as_bytes(), &mut normalized);
    normalized
}

impl Normalizer {
    pub(super) fn feed(&mut self, bytes: &[u8], out: &mut Vec<u8>) {
        out.reserve(bytes.len());
        for &byte in bytes {
            let kept = KEPT[usize::from(byte)];
            let ends_number = || kept <= SPECIAL && out.last().is_some_and(u8::is_ascii_digit);
            if byte == b':' || (byte != 0 && ends_number()) {
                self.stops.push(out.len());
            }
            match (self.state, kept) {
                (State::Text, 0) => {}
                (State::Text, kept @ 2..) => out.push(kept),
                // UTF-16 has one beside each character, and a line may be wrapped within an escape.
                _ if matches!(byte, 0 | b'\n' | b'\r') => {}
                (state, _) => self.state = step(state, byte, out),
            }
        }
    }

    /// Whether a number has ended at that place in the output, or a colon stood there.
    pub(super) fn stops_at(&self, place: usize) -> bool {
        self.stops.binary_search(&place).is_ok()
    }

    /// The caller has dropped so many bytes from the start of the output.
    pub(super) fn forget(&mut self, count: usize) {
        self.stops.dedup();
        self.stops.retain_mut(|place| place.checked_sub(count).map(|it| *place = it).is_some());
    }
}

fn step(state: State, byte: u8, out: &mut Vec<u8>) -> State {
    match (state, byte) {
        (State::Backslash, b'n' | b'r' | b't') => State::Text,
        (State::Backslash, b'x') => State::Number(2, 16, 0),
        (State::Backslash, b'u') => State::Number(4, 16, 0),
        (State::Backslash, b'0') => State::Number(2, 8, 0),
        (State::Backslash, b'e') | (State::Caret, b'[') | (_, 0x1b) => State::Escape,
        (State::Number(left, base, value), _)
            if let Some(digit) = char::from(byte).to_digit(base) =>
        {
            match value * base + digit {
                value if left > 1 => State::Number(left - 1, base, value),
                value => step(State::Text, u8::try_from(value).unwrap_or(b' '), out),
            }
        }
        (State::Escape, b'[') | (State::Colour, b'0'..=b'?') => State::Colour,
        (State::Colour, _) => State::Text,
        (State::Entity(length), b';') => {
            let start = out.len().saturating_sub(length.into());
            out.truncate(if ENTITIES.contains(&&out[start..]) { start } else { out.len() });
            State::Text
        }
        (State::Entity(length), b'#') => State::Entity(length),
        (_, b'\\') => State::Backslash,
        (_, b'^') => State::Caret,
        (_, b'&') => State::Entity(0),
        _ => match (state, KEPT[usize::from(byte)]) {
            (_, 0) => State::Text,
            (state, kept) => {
                out.push(kept);
                if let State::Entity(length @ ..4) = state {
                    State::Entity(length + 1)
                } else {
                    State::Text
                }
            }
        },
    }
}

/// Reads a report from what follows `xid` in normalized text: `pci00003b0079,pid…`.
pub(super) fn report(rest: &str, is_switch: bool) -> Option<Report> {
    let (place, text) = rest.strip_prefix("pci").unwrap_or(rest).split_once(',')?;
    let (address, code) = place.split_at_checked(8 + usize::from(is_switch))?;
    // A MIG instance's number has two digits.
    let code = code.strip_prefix("gpui").map_or(Some(code), |instance| instance.get(2..))?;
    let code =
        code.parse().ok().filter(|_| address.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
    let text = text.split("xid").next()?;
    let is_fatal = match is_switch {
        true => text.starts_with("fatal") || xid::is_fatal_sxid(code),
        false => {
            matches!(code, 144..=150) && text.contains("fatalxc") && !text.contains("nonfatalxc")
        }
    };
    let action = text
        .split_once("to0x")
        .filter(|_| code == xid::RECOVERY_ACTION)
        .and_then(|(_, to)| to.get(..1)?.parse().ok());
    let device = format!("{}:{}:{}", &address[..4], &address[4..6], &address[6..8]);
    Some(Report { device, is_switch, code, is_fatal, action, ..Report::default() })
}
