//! Kubernetes objects from files, as `kubectl` writes them or as people type them.

mod documents;
mod files;

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::Context;
use serde::Deserialize;
use serde_json::Value;

use super::object::{Kind, Metadata, is_name};
use super::store::Event;
use super::{
    Changed, EgressService, Invalid, Namespace, Node, Object, Pod, Pool, Service, Slice, State,
    Update,
};

/// The state that some manifests describe.
#[derive(Debug, Default)]
pub struct Manifests {
    pub state: State,
    /// What was skipped, each with its place and the cause.
    pub problems: Vec<String>,
    /// The words of documents that could not be tied to an object.
    stray_words: HashSet<String>,
}

impl Manifests {
    /// Reads files, folders or `-`. Of two objects with the same name, the later counts.
    pub fn read(paths: &[PathBuf]) -> anyhow::Result<Self> {
        let mut manifests = Self::default();
        for path in paths {
            let found = files::expand(path)?;
            anyhow::ensure!(
                !found.is_empty(),
                "{} holds no .yaml, .yml or .json file",
                path.display()
            );
            for file in found {
                let label =
                    if file.as_path() == "-" { "stdin".into() } else { file.display().to_string() };
                manifests.add_text(
                    &label,
                    &files::read(&file).with_context(|| format!("cannot read {label}"))?,
                );
            }
        }
        Ok(manifests)
    }

    pub fn add_text(&mut self, file: &str, text: &str) {
        for document in documents::split(text) {
            let place = format!("{file}:{}", document.line);
            match document.value {
                Ok(value) => self.add_value(&place, value, None),
                Err(why) => self.give_up(&place, &why, document.text),
            }
        }
        let named = self
            .state
            .services
            .names()
            .filter(|name| self.stray_words.contains(name.name.as_str()));
        self.state.doubtful = named.cloned().collect();
        (self.state.is_final, self.state.is_excerpt) = (true, true);
    }

    /// Adds an object or a list. The items of a typed list, such as `ServiceList`, name no kind.
    fn add_value(&mut self, place: &str, mut value: Value, implied_kind: Option<&str>) {
        let kind = value["kind"].as_str().or(implied_kind).unwrap_or_default().to_owned();
        let items = match &mut value {
            Value::Null => return,
            Value::Array(items) => Some(items),
            list if kind.ends_with("List") => list.get_mut("items").and_then(Value::as_array_mut),
            _ => None,
        };
        if let Some(items) = items {
            for (index, item) in std::mem::take(items).into_iter().enumerate() {
                self.add_value(&format!("{place} items[{index}]"), item, kind.strip_suffix("List"));
            }
        } else if kind.is_empty() {
            self.give_up(place, "not a Kubernetes object: it has no kind", &value.to_string());
        } else if !kind.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            self.give_up(place, &format!("{kind:?} cannot be a kind"), &value.to_string());
        } else {
            stringify_labels(&mut value);
            self.add::<Service>(place, &kind, &value);
            self.add::<Slice>(place, &kind, &value);
            self.add::<Node>(place, &kind, &value);
            self.add::<EgressService>(place, &kind, &value);
            self.add::<Pod>(place, &kind, &value);
            self.add::<Pool>(place, &kind, &value);
            self.add::<Namespace>(place, &kind, &value);
        }
    }

    /// Adds the object if it is a `K`. Other API groups have kinds of the same names.
    fn add<K: Kind>(&mut self, place: &str, kind: &str, value: &Value)
    where
        Update: From<Event<K>>,
    {
        let group = value["apiVersion"]
            .as_str()
            .map(|api| api.split_once('/').map_or("", |(group, _)| group));
        // A real API group has a dot in its name, unless it is one of a few without such kinds.
        let is_foreign = group.is_some_and(|group| group != K::GROUP && group.contains('.'));
        if !kind.eq_ignore_ascii_case(K::KIND) || is_foreign {
            return;
        } else if kind != K::KIND {
            return self.give_up(
                place,
                &format!("write the kind as {}", K::KIND),
                &value.to_string(),
            );
        }
        match parse::<K>(value) {
            Ok(object) => {
                let mut changed = Changed::default();
                self.state.apply(Event::Put(Box::new(object)).into(), &mut changed);
                self.problems
                    .extend(changed.complaints.iter().map(|why| format!("{place}: {why}")));
            }
            Err(why) => {
                self.give_up(place, &format!("the {kind} is skipped: {why}"), &value.to_string())
            }
        }
    }

    /// Any Service that the text mentions may have lost a slice with it.
    fn give_up(&mut self, place: &str, why: &str, text: &str) {
        self.problems.push(format!("{place}: {why}"));
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-');
        self.stray_words.extend(words.map(String::from));
    }
}

/// Fails only if the object cannot even be named.
fn parse<K: Kind>(value: &Value) -> Result<Object<K>, Invalid> {
    let metadata = Metadata::deserialize(&value["metadata"])
        .map_err(|error| Invalid::new("metadata", error))?;
    let object = match serde_path_to_error::deserialize(value) {
        Ok(raw) => Object::parse(raw),
        Err(error) => Object::malformed(&metadata, Invalid::new(error.path(), error.inner())),
    };
    let is_valid =
        |name: &str| is_name(name) && !name.ends_with('.') && name == name.to_lowercase();
    match is_valid(&object.name.name) && (!K::NAMESPACED || is_valid(&object.name.namespace)) {
        true => Ok(object),
        false => Err(Invalid::new(
            "metadata",
            format_args!("{:?} is not a valid name", object.name.to_string()),
        )),
    }
}

/// People leave the quotes off values such as `true`, `1` and the empty string.
fn stringify_labels(object: &mut Value) {
    for pointer in ["/metadata/labels", "/metadata/annotations"] {
        let values =
            object.pointer_mut(pointer).and_then(Value::as_object_mut).into_iter().flatten();
        for (_, value) in values.filter(|(_, value)| !value.is_string()) {
            *value = if value.is_null() { "".into() } else { value.to_string().into() };
        }
    }
}
