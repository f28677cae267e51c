//! Cuts a manifest into its documents, so that a broken one does not hide the others.

use std::cell::OnceCell;

use serde::de::{DeserializeSeed, IgnoredAny};
use serde_json::Value;
use serde_json::value::RawValue;

use super::budget::Budget;
use super::outline::{Outline, Step};

/// The same as `serde_json`'s own.
const DEPTH_LIMIT: usize = 128;

pub struct Document<'a> {
    pub text: &'a str,
    /// The line of the file on which `text` starts.
    first_line: usize,
    is_json: bool,
    outline: OnceCell<Outline>,
}

/// An error, after its line.
type Failure = (usize, String);

/// Each YAML document, and each of any JSON values that stand in a row.
pub fn split(text: &str) -> impl Iterator<Item = Document<'_>> {
    let mut lines = text.split_inclusive('\n').enumerate();
    let (mut start, mut first_line, mut end) = (0, 1, 0);
    let parts = std::iter::from_fn(move || {
        let (from, line) = (start, first_line);
        for (index, whole) in lines.by_ref() {
            let rest = whole.strip_prefix("---").or(whole.strip_prefix("..."));
            let to = end;
            end += whole.len();
            if let Some(rest) =
                rest.filter(|rest| rest.chars().next().is_none_or(char::is_whitespace))
            {
                (start, first_line) = (end - rest.len(), index + 1);
                return Some((&text[from..to], line));
            }
        }
        start = end;
        (from < end).then(|| (&text[from..], line))
    });
    parts
        .filter(|(text, _)| content(text).is_some())
        .flat_map(|(text, line)| json_values(text, line))
}

/// The first line that is no comment, after the number of those before it.
fn content(text: &str) -> Option<(usize, &str)> {
    text.lines()
        .map(str::trim_start)
        .enumerate()
        .find(|(_, line)| !matches!(line.bytes().next(), None | Some(b'#' | b'%')))
}

fn json_error(text: &str) -> Option<serde_json::Error> {
    serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>().find_map(Result::err)
}

fn looks_like_json(text: &str) -> bool {
    content(text).is_some_and(|(_, line)| line.starts_with(['{', '[']))
}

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
    let (mut values, mut counted) =
        (serde_json::Deserializer::from_str(text).into_iter::<&RawValue>(), 0);
    Box::new(std::iter::from_fn(move || {
        let value = values.next()?.ok()?.get();
        let start = values.byte_offset() - value.len();
        first_line += text[std::mem::replace(&mut counted, start)..start].matches('\n').count();
        Some(document(value, first_line, true))
    }))
}

impl Document<'_> {
    pub fn line(&self) -> usize {
        self.first_line + content(self.text).map_or(0, |(skipped, _)| skipped)
    }

    pub fn line_of(&self, path: &[Step]) -> usize {
        let read =
            || serde_saphyr::from_str_with_options(self.text, yaml_options()).unwrap_or_default();
        let line = self.outline.get_or_init(read).line_of(path);
        line.map_or_else(|| self.line(), |line| self.first_line + line.max(1) - 1)
    }

    pub fn parse(&self, budget: &mut Budget) -> Result<Value, Failure> {
        let parsed = match self.is_json {
            true => budget
                .deserialize(&mut serde_json::Deserializer::from_str(self.text))
                .map_err(json_failure),
            // Text that is neither has the fault that the parser of its look finds.
            false if looks_like_json(self.text) => self.yaml(budget).map_err(|as_yaml| {
                let first = budget.deserialize(&mut serde_json::Deserializer::from_str(self.text));
                first.err().or_else(|| json_error(self.text)).map_or(as_yaml, json_failure)
            }),
            false => self.yaml(budget),
        };
        parsed.map_err(|(line, why)| (self.first_line + line.max(1) - 1, why))
    }

    fn yaml(&self, budget: &mut Budget) -> Result<Value, Failure> {
        let read = |from: serde_saphyr::Deserializer| budget.deserialize(from);
        serde_saphyr::with_deserializer_from_str_with_options(self.text, yaml_options(), read)
            .map_err(|error| {
                let line = error.location().map_or(1, |location| location.line() as usize);
                if let Some(serde_saphyr::budget::BudgetBreach::Depth { .. }) =
                    error.budget_breach()
                {
                    return (line, too_deep());
                }
                let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
                (line, format!("not valid YAML: {}", without_position(&message)))
            })
    }
}

/// The [`Budget`] stands in for the crate's limits on size.
fn yaml_options() -> serde_saphyr::Options {
    let budget = serde_saphyr::budget! {
        max_depth: DEPTH_LIMIT,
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
    match without_position(&error.to_string()) {
        "recursion limit exceeded" => (error.line(), too_deep()),
        message => (error.line(), format!("not valid JSON: {message}")),
    }
}

fn too_deep() -> String {
    format!("it is nested deeper than the limit of {DEPTH_LIMIT} levels")
}

/// A parser's message without its position, which counts from the document and not the file.
fn without_position(message: &str) -> &str {
    message.rsplit_once(" at line ").map_or(message, |(message, _)| message)
}
