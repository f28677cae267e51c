//! Cuts a manifest into its documents, so that a broken one does not hide the others.

use serde_json::Value;

/// The same as `serde_json`'s own.
const DEPTH_LIMIT: usize = 128;

pub struct Document<'a> {
    /// Where it starts or, if it is unreadable, where it goes wrong.
    pub line: usize,
    pub text: &'a str,
    pub value: Result<Value, String>,
}

pub fn split(text: &str) -> Vec<Document<'_>> {
    let mut documents = Vec::new();
    let (mut start, mut first_line, mut end) = (0, 1, 0);
    for (index, line) in text.split_inclusive('\n').enumerate() {
        let rest = line.strip_prefix("---");
        if rest.is_some_and(|rest| rest.chars().next().is_none_or(char::is_whitespace)) {
            documents.extend(parse(&text[start..end], first_line));
            (start, first_line) = (end + "---".len(), index + 1);
        }
        end += line.len();
    }
    documents.extend(parse(&text[start..], first_line));
    documents
}

/// One YAML document, or any number of JSON ones.
fn parse(text: &str, first_line: usize) -> Vec<Document<'_>> {
    let is_content =
        |line: &&str| !matches!(line.trim_start().bytes().next(), None | Some(b'#' | b'%'));
    let Some((skipped, content)) = text.lines().enumerate().find(|(_, line)| is_content(line))
    else {
        return Vec::new();
    };
    let is_json = content.trim_start().starts_with(['{', '[']);
    let values = match is_json {
        true => json(text).or_else(|error| yaml(text).map_err(|_| error)),
        false => yaml(text),
    };
    match values {
        Ok(values) => {
            let line = first_line + skipped;
            values.into_iter().map(|value| Document { line, text, value: Ok(value) }).collect()
        }
        Err((line, why)) => {
            vec![Document { line: first_line + line.max(1) - 1, text, value: Err(why) }]
        }
    }
}

/// An error, after its line within the document.
type Failure = (usize, String);

fn too_deep() -> String {
    format!("it is nested deeper than the limit of {DEPTH_LIMIT} levels")
}

/// A parser's message without its position, which counts from the document and not the file.
fn without_position(message: &str) -> &str {
    message.rsplit_once(" at line ").map_or(message, |(message, _)| message)
}

fn json(text: &str) -> Result<Vec<Value>, Failure> {
    let values: Result<_, _> = serde_json::Deserializer::from_str(text).into_iter().collect();
    values.map_err(|error| match without_position(&error.to_string()) {
        "recursion limit exceeded" => (error.line(), too_deep()),
        message => (error.line(), format!("not valid JSON: {message}")),
    })
}

fn yaml(text: &str) -> Result<Vec<Value>, Failure> {
    // The file's size bounds what is written out. The crate's defaults bound what aliases add.
    let budget = serde_saphyr::budget! {
        max_depth: DEPTH_LIMIT,
        max_events: 1_000_000 + 2 * text.len(),
        max_nodes: 250_000 + text.len(),
        max_total_scalar_bytes: (64 << 20) + text.len(),
    };
    let options =
        serde_saphyr::options! { budget: budget, with_snippet: false, emit_comments: false };
    serde_saphyr::from_str_multiple_with_options(text, options).map_err(|error| {
        let line = error.location().map_or(1, |location| location.line() as usize);
        let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
        match error.budget_breach() {
            Some(serde_saphyr::budget::BudgetBreach::Depth { .. }) => (line, too_deep()),
            _ => (line, format!("not valid YAML: {}", without_position(&message))),
        }
    })
}
