//! The keys of `config.yaml`, which follow from the flags of [`Config`].

use clap::{Arg, ArgAction, Args, Command};
use heck::ToLowerCamelCase;
use itertools::Itertools;
use serde_json::Value;

use super::declaration::Config;

pub struct Key {
    /// The flag's name in camelCase.
    pub name: String,
    pub flag: Arg,
}

/// A parser for nothing but the flags of [`Config`].
pub fn parser() -> Command {
    Config::augment_args(Command::new("").no_binary_name(true).disable_help_flag(true))
}

impl Key {
    pub fn all() -> Vec<Self> {
        let key = |flag: &Arg| Self {
            name: flag.get_id().as_str().to_lower_camel_case(),
            flag: flag.clone(),
        };
        parser().get_arguments().map(key).collect()
    }

    fn is_list(&self) -> bool {
        matches!(self.flag.get_action(), ArgAction::Append)
    }

    /// The flag with these values, as one word of a command line. An empty list gives a word only
    /// where that differs from no list at all.
    pub fn argument(&self, values: &[String]) -> Option<String> {
        let flag = format!("--{}", self.flag.get_long()?);
        if !values.is_empty() {
            return Some(format!("{flag}={}", values.join(",")));
        }
        let may_stand_alone = self.flag.get_num_args().is_some_and(|range| range.min_values() == 0);
        if may_stand_alone { Some(flag) } else { None }
    }

    /// The flag's values for a value in the file.
    pub fn values(&self, value: &Value) -> Result<Vec<String>, &'static str> {
        match value {
            Value::Array(items) if self.is_list() => items.iter().map(scalar).try_collect(),
            _ => Ok(vec![scalar(value)?]),
        }
    }
}

fn scalar(value: &Value) -> Result<String, &'static str> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Bool(_) | Value::Number(_) => Ok(value.to_string()),
        Value::Null | Value::Array(_) | Value::Object(_) => Err("give one word or number here"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, json};

    use super::*;

    impl Key {
        fn is_switch(&self) -> bool {
            matches!(self.flag.get_action(), ArgAction::SetTrue)
        }

        fn schema(&self) -> Value {
            let words = self.flag.get_possible_values();
            let words = words.iter().map(|word| word.get_name()).collect_vec();
            let mut schema = if self.is_switch() {
                json!({"type": "boolean"})
            } else if self.is_list() {
                json!({"type": "array", "items": {"type": ["string", "integer"]}})
            } else if !words.is_empty() {
                json!({"enum": words})
            } else {
                json!({"type": ["string", "integer"]})
            };
            schema["description"] = self.flag.get_help().unwrap().to_string().into();
            schema
        }
    }

    /// Checks that `edit` changes nothing in a file of the chart, or else writes it on request.
    fn chart_file_follows(name: &str, edit: impl FnOnce(&mut Value)) {
        let path = format!("{}/deploy/chart/{name}", env!("CARGO_MANIFEST_DIR"));
        let present: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        let mut desired = present.clone();
        edit(&mut desired);
        if std::env::var("INSTA_UPDATE").as_deref() == Ok("always") {
            return std::fs::write(path, format!("{desired:#}\n")).unwrap();
        }
        assert_eq!(present, desired, "{name} is out of date; run with INSTA_UPDATE=always");
    }

    #[test]
    fn the_chart_has_exactly_these_keys() {
        let keys = Key::all();
        let schemas: Map<_, _> = keys.iter().map(|key| (key.name.clone(), key.schema())).collect();
        chart_file_follows("values.schema.json", |schema| {
            schema["properties"]["config"]["properties"] = schemas.into();
        });
        // Templates cannot read the schema, and need this to find the settings among extraArgs.
        let flag = |key: &Key| {
            let shape = key.schema()["type"].as_str().unwrap_or("scalar").to_owned();
            (format!("--{}", key.flag.get_long().unwrap()), json!({"key": key.name, "type": shape}))
        };
        chart_file_follows("flags.json", |flags| *flags = keys.iter().map(flag).collect());
    }
}
