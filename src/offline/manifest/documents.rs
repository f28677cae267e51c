//! Cuts a manifest into its documents, so that a broken one does not hide the others.

use std::cell::OnceCell;

use serde::de::{DeserializeSeed, IgnoredAny};
use serde_json::Value;
use serde_json::value::RawValue;

use super::budget::Budget;
use super::outline::{Outline, Step};

/// YAML gets the same limit on nesting that `serde_json` has.
const MAX_DEPTH: usize = 128;

pub struct Document<'a> {
    pub text: &'a str,
    /// The line of the file on which `text` starts.
    first_line: usize,
    is_json: bool,
    outline: OnceCell<Outline>,
}

/// Why a document cannot be parsed.
pub struct Failure {
    pub line: usize,
    pub why: String,
}

/// Each YAML document, and each of any JSON values that stand in a row.
pub fn split(text: &str) -> impl Iterator<Item = Document<'_>> {
    yaml_documents(text)
        .filter(|(text, _)| first_content(text).is_some())
        .flat_map(|(text, first_line)| json_values(text, first_line))
}

/// The texts between YAML's document markers, each with the line on which it starts.
fn yaml_documents(text: &str) -> impl Iterator<Item = (&str, usize)> {
    let mut lines = text.split_inclusive('\n').enumerate();
    let mut next_start = 0;
    let mut next_first_line = 1;
    let mut offset = 0;
    std::iter::from_fn(move || {
        let start = next_start;
        let first_line = next_first_line;
        for (index, line) in lines.by_ref() {
            let line_start = offset;
            offset += line.len();
            if let Some(rest) = after_marker(line) {
                // The next document may begin on the marker's own line.
                next_start = offset - rest.len();
                next_first_line = index + 1;
                return Some((&text[start..line_start], first_line));
            }
        }
        next_start = offset;
        if start < offset { Some((&text[start..], first_line)) } else { None }
    })
}

/// The rest of a line that starts with one of the document markers `---` and `...`.
fn after_marker(line: &str) -> Option<&str> {
    let rest = line.strip_prefix("---").or(line.strip_prefix("..."))?;
    let is_marker = rest.chars().next().is_none_or(char::is_whitespace);
    if is_marker { Some(rest) } else { None }
}

/// The index and the text of the first line that is not blank, a comment or a directive.
fn first_content(text: &str) -> Option<(usize, &str)> {
    let mut lines = text.lines().map(str::trim_start).enumerate();
    lines.find(|(_, line)| !matches!(line.bytes().next(), None | Some(b'#' | b'%')))
}

fn json_error(text: &str) -> Option<serde_json::Error> {
    serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>().find_map(Result::err)
}

fn looks_like_json(text: &str) -> bool {
    first_content(text).is_some_and(|(_, line)| line.starts_with(['{', '[']))
}

/// One document for each value if the text is valid JSON, and otherwise the whole text as one YAML document.
fn json_values(text: &str, mut first_line: usize) -> Box<dyn Iterator<Item = Document<'_>> + '_> {
    let document = |text, first_line, is_json| Document {
        text,
        first_line,
        is_json,
        outline: OnceCell::new(),
    };
    if !looks_like_json(text) || json_error(text).is_some() {
        return Box::new(std::iter::once(document(text, first_line, false)));
    }
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    let mut previous_start = 0;
    Box::new(std::iter::from_fn(move || {
        let value = values.next()?.ok()?.get();
        let start = values.byte_offset() - value.len();
        first_line += text[previous_start..start].matches('\n').count();
        previous_start = start;
        Some(document(value, first_line, true))
    }))
}

impl Document<'_> {
    pub fn line(&self) -> usize {
        self.first_line + first_content(self.text).map_or(0, |(skipped, _)| skipped)
    }

    pub fn line_of(&self, path: &[Step]) -> usize {
        let read =
            || serde_saphyr::from_str_with_options(self.text, yaml_options()).unwrap_or_default();
        match self.outline.get_or_init(read).line_of(path) {
            Some(line) => self.line_in_file(line),
            None => self.line(),
        }
    }

    /// Converts a parser's line, which counts from the start of the document.
    fn line_in_file(&self, line: usize) -> usize {
        self.first_line + line.max(1) - 1
    }

    pub fn parse(&self, budget: &mut Budget) -> Result<Value, Failure> {
        let parsed = if self.is_json {
            self.parse_json(budget).map_err(json_failure)
        } else {
            self.parse_yaml(budget)
        };
        let mut failure = match parsed {
            Ok(value) => return Ok(value),
            Err(failure) => failure,
        };
        // Text that looks like JSON, and is not valid YAML either, is better explained by the JSON parser.
        if !self.is_json && looks_like_json(self.text) {
            let in_first_value = self.parse_json(budget).err();
            if let Some(error) = in_first_value.or_else(|| json_error(self.text)) {
                failure = json_failure(error);
            }
        }
        failure.line = self.line_in_file(failure.line);
        Err(failure)
    }

    fn parse_json(&self, budget: &mut Budget) -> serde_json::Result<Value> {
        budget.deserialize(&mut serde_json::Deserializer::from_str(self.text))
    }

    fn parse_yaml(&self, budget: &mut Budget) -> Result<Value, Failure> {
        let read = |from: serde_saphyr::Deserializer| budget.deserialize(from);
        let parsed =
            serde_saphyr::with_deserializer_from_str_with_options(self.text, yaml_options(), read);
        parsed.map_err(|error| {
            let line = error.location().map_or(1, |location| location.line() as usize);
            if let Some(serde_saphyr::budget::BudgetBreach::Depth { .. }) = error.budget_breach() {
                return Failure { line, why: too_deep() };
            }
            let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            Failure { line, why: format!("not valid YAML: {}", without_position(&message)) }
        })
    }
}

/// The [`Budget`] stands in for the crate's limits on size.
fn yaml_options() -> serde_saphyr::Options {
    let budget = serde_saphyr::budget! {
        max_depth: MAX_DEPTH,
        max_events: usize::MAX,
        max_nodes: usize::MAX,
        max_total_scalar_bytes: usize::MAX,
        max_aliases: usize::MAX,
        max_merge_keys: usize::MAX,
        enforce_alias_anchor_ratio: false,
    };
    serde_saphyr::options! { budget: budget, with_snippet: false, emit_comments: false }
}

fn json_failure(error: serde_json::Error) -> Failure {
    let why = match without_position(&error.to_string()) {
        "recursion limit exceeded" => too_deep(),
        message => format!("not valid JSON: {message}"),
    };
    Failure { line: error.line(), why }
}

fn too_deep() -> String {
    format!("it is nested deeper than the limit of {MAX_DEPTH} levels")
}

/// A parser's message without its position, which counts from the document and not the file.
fn without_position(message: &str) -> &str {
    message.rsplit_once(" at line ").map_or(message, |(message, _)| message)
}
