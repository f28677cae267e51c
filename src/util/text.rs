//! Small functions for names and messages.

use std::fmt::{self, Display, Write};

use itertools::Itertools;
use sha2::{Digest, Sha256};

/// A string that needs no allocation while it is short.
pub type Text = compact_str::CompactString;

/// Sixteen hexadecimal digits that stand for `text` in every release.
pub fn digest(text: &str) -> String {
    Sha256::digest(text).iter().take(8).map(|byte| format!("{byte:02x}")).collect()
}

/// A number with its noun, as in "1 node" and "2 nodes".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A part from 0 to 1, as in "12.5%" and "50%".
pub fn percent(part: f64) -> String {
    format!("{}%", (part * 1000.0).round() / 10.0)
}

/// The first few items, and how many more there are.
pub fn some_of<T: Display>(items: impl IntoIterator<Item = T>, max_shown: usize) -> String {
    let mut items = items.into_iter();
    let shown = items.by_ref().take(max_shown).join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// Shortens a user's text so that a message can repeat it. An annotation may have 256 kB, and the end of a message
/// often has its cause, so the middle is left out.
pub fn cut_short(text: &str) -> Text {
    // No name in Kubernetes is longer than this.
    const KEPT_AT_EACH_END: usize = 253;
    if text.len() <= 2 * KEPT_AT_EACH_END {
        return text.into();
    }
    let start = &text[..text.floor_char_boundary(KEPT_AT_EACH_END)];
    let end = &text[text.ceil_char_boundary(text.len() - KEPT_AT_EACH_END)..];
    format!("{start}[{} bytes left out]{end}", text.len() - start.len() - end.len()).into()
}

/// Reads a boolean as Go does.
pub fn parse_bool(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}

/// Shows a value with its control characters escaped, so that users' text cannot forge a line or
/// steer a terminal.
pub struct Escaped<T>(pub T);

impl<T: Display> Display for Escaped<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for c in self.0.to_string().chars() {
            let reorders_text = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            if c.is_control() || reorders_text {
                c.escape_default().fmt(f)?;
            } else {
                f.write_char(c)?;
            }
        }
        Ok(())
    }
}
