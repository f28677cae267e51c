//! Puts the objects of some documents into a state.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::budget::Budget;
use super::documents::{self, Document, Failure};
use super::metallb::{ClusterIps, add_cluster_ips, why_skipped};
use super::outline::Step;
use super::{fields, files};
use crate::cluster::{
    Changed, Completeness, EndpointSlice, Namespace, Node, Pod, Service, State, Update,
};
use crate::egress::api::EgressService;
use crate::kube::object::{Kind, Metadata};
use crate::kube::{Delta, Invalid, Object};
use crate::ovnkube::NetworkAttachment;
use crate::pools::api::metallb::{
    BfdTimers, BgpAdvertisement, BgpPeer, CommunityAliases, IpAddressPool, L2Advertisement,
    MetalLbPod, Resource,
};
use crate::pools::api::{ExternalIpPool, PasswordSecret};
use crate::settings::Settings;
use crate::util::{Name, is_name};

/// Past this many problems the input is refused.
const MAX_PROBLEMS: usize = 1000;
/// Past this many warnings the rest are only counted.
const MAX_WARNINGS: usize = 100;
/// A Service's name is a DNS label, so a longer word cannot be one.
const MAX_SERVICE_NAME_LENGTH: usize = 63;

/// The state that some manifests describe.
#[derive(Debug, Default)]
pub struct Manifests {
    pub state: State,
    /// What was skipped, each with its place and the cause.
    pub problems: Vec<String>,
    /// What was read, though it looks like a mistake.
    pub warnings: Vec<String>,
}

#[derive(Default)]
struct Reader {
    read: Manifests,
    /// MetalLB's resources are read only if this namespace is set.
    metallb_namespace: Option<String>,
    cluster_ips: ClusterIps,
    budget: Budget,
    /// Where each object was given.
    places: BTreeMap<(&'static str, Name), String>,
    /// The Service that each slice names.
    services_of_slices: BTreeMap<Name, Option<Name>>,
    /// The unknown fields that already have a warning, as `KIND FIELD`.
    newer_fields: HashSet<String>,
    /// The words of documents that could not be tied to an object.
    stray_words: HashSet<String>,
}

/// Where a value stands.
struct Place<'a> {
    file: &'a str,
    line: usize,
    document: &'a Document<'a>,
    path: Vec<Step>,
}

/// A field that is misspelt or misplaced.
struct Mistake<'a> {
    place: Place<'a>,
    why: Invalid,
}

impl Manifests {
    /// Reads files, folders or `-`. Of two objects with the same name, the later counts.
    pub fn read(
        paths: &[PathBuf],
        settings: &Settings,
        cluster_ips: ClusterIps,
    ) -> anyhow::Result<Self> {
        let mut reader = Reader { cluster_ips, ..Reader::new(settings) };
        for path in paths {
            for file in files::expand(path)? {
                let label =
                    if file.as_path() == "-" { "stdin".into() } else { file.display().to_string() };
                let added = files::read(&file).and_then(|text| reader.add_text(&label, &text));
                added.with_context(|| format!("cannot read {label}"))?;
            }
        }
        Ok(reader.finish())
    }

    /// Takes each file's name and its text.
    pub fn from_texts<'a>(
        files: impl IntoIterator<Item = (&'a str, &'a str)>,
        settings: &Settings,
    ) -> anyhow::Result<Self> {
        let mut reader = Reader::new(settings);
        for (label, text) in files {
            reader.add_text(label, text).with_context(|| format!("cannot read {label}"))?;
        }
        Ok(reader.finish())
    }

    #[cfg(test)]
    pub fn from_text(text: &str) -> anyhow::Result<Self> {
        let mut reader = Reader::default();
        reader.add_text("test", text)?;
        Ok(reader.finish())
    }
}

impl Reader {
    fn new(settings: &Settings) -> Self {
        let metallb_namespace = settings.metallb.as_ref().map(|metallb| metallb.namespace.clone());
        Self { metallb_namespace, ..Self::default() }
    }

    fn add_text(&mut self, file: &str, text: &str) -> anyhow::Result<()> {
        self.budget.earn(text.len());
        for document in &mut documents::split(text) {
            let place =
                Place { file, line: document.line(), document: &document, path: Vec::new() };
            let parsed = document.parse(&mut self.budget);
            self.budget.check()?;
            match parsed {
                Ok(value) => self.add_value(&place, value, None)?,
                Err(Failure { line, why }) => {
                    self.give_up(&Place { line, ..place }, &why, document.text)
                }
            }
            self.check_problems()?;
        }
        Ok(())
    }

    fn check_problems(&self) -> anyhow::Result<()> {
        let problems = &self.read.problems;
        ensure!(
            problems.len() <= MAX_PROBLEMS,
            "it passes the limit of {MAX_PROBLEMS} problems; the first is {}",
            problems[0]
        );
        Ok(())
    }

    /// Adds an object or a list. The items of a typed list, such as `ServiceList`, name no kind.
    fn add_value(
        &mut self,
        place: &Place,
        mut value: Value,
        implied_kind: Option<&str>,
    ) -> anyhow::Result<()> {
        let kind = value["kind"].as_str().or(implied_kind).unwrap_or_default().to_owned();
        let is_list = kind == "List" || (kind.ends_with("List") && value.get("spec").is_none());
        if is_list && let Some(mistake) = self.check_fields(place, "List", &value) {
            let why = format!("the {kind} is skipped: {}", mistake.why);
            self.give_up(&mistake.place, &why, &value.to_string());
            return Ok(());
        }
        let (items, steps) = match &mut value {
            Value::Null => return Ok(()),
            Value::Array(items) => (Some(items), vec![]),
            list if is_list => (
                list.get_mut("items").and_then(Value::as_array_mut),
                vec![Step::Key("items".into())],
            ),
            _ => (None, vec![]),
        };
        if let Some(items) = items {
            for (index, item) in std::mem::take(items).into_iter().enumerate() {
                let path = [&place.path[..], &steps, &[Step::Index(index)]].concat();
                self.add_value(&Place { path, ..*place }, item, kind.strip_suffix("List"))?;
                self.check_problems()?;
            }
        } else if kind.is_empty() {
            self.give_up(place, "not a Kubernetes object: it has no kind", &value.to_string());
        } else if !kind.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            self.give_up(place, &format!("{kind:?} cannot be a kind"), &value.to_string());
        } else if kind == "Endpoints" {
            let text = |key| value["metadata"][key].as_str();
            let name =
                Name::new(text("namespace").unwrap_or("default"), text("name").unwrap_or_default());
            self.places.insert(("Endpoints", name), place.to_string());
        } else {
            stringify_labels(&mut value);
            if kind == Service::KIND && self.cluster_ips == ClusterIps::MadeUp {
                add_cluster_ips(&mut value, self.places.len());
            }
            self.add::<Service>(place, &kind, &value);
            self.add::<EndpointSlice>(place, &kind, &value);
            self.add::<Node>(place, &kind, &value);
            self.add::<EgressService>(place, &kind, &value);
            self.add::<Pod>(place, &kind, &value);
            self.add::<ExternalIpPool>(place, &kind, &value);
            self.add::<Namespace>(place, &kind, &value);
            self.add::<NetworkAttachment>(place, &kind, &value);
            self.add_metallb_object(place, &kind, value);
        }
        Ok(())
    }

    /// Adds the object if it is in MetalLB's namespace. An object that names no namespace is taken to be there.
    fn add_metallb_object(&mut self, place: &Place, kind: &str, mut value: Value) {
        let Some(namespace) = self.metallb_namespace.as_deref() else { return };
        if let Some(why) = why_skipped(kind, &value, namespace) {
            self.read.problems.push(format!("{place}: {why}"));
            return;
        }
        let Some(metadata) = value["metadata"].as_object_mut() else { return };
        if metadata.entry("namespace").or_insert(namespace.into()) != namespace {
            return;
        }
        self.add::<IpAddressPool>(place, kind, &value);
        self.add::<Resource<L2Advertisement>>(place, kind, &value);
        self.add::<Resource<BgpAdvertisement>>(place, kind, &value);
        self.add::<Resource<BgpPeer>>(place, kind, &value);
        self.add::<Resource<BfdTimers>>(place, kind, &value);
        self.add::<Resource<CommunityAliases>>(place, kind, &value);
        self.add::<MetalLbPod>(place, kind, &value);
        if value["type"] == "kubernetes.io/basic-auth" {
            self.add::<PasswordSecret>(place, kind, &value);
        }
    }

    /// Adds the object if it is a `K`. Other API groups have kinds of the same names.
    fn add<K: Kind>(&mut self, place: &Place, kind: &str, value: &Value)
    where
        Update: From<Delta<K>>,
    {
        let group = value["apiVersion"]
            .as_str()
            .map(|api| api.split_once('/').map_or("", |(group, _)| group));
        // A real API group has a dot in its name, unless it is one of a few without such kinds.
        let is_foreign = group.is_some_and(|group| group != K::GROUP && group.contains('.'));
        if !kind.eq_ignore_ascii_case(K::KIND) || is_foreign {
            return;
        }
        if kind != K::KIND {
            self.give_up(place, &format!("write the kind as {}", K::KIND), &value.to_string());
            return;
        }
        let mistake = self.check_fields(place, kind, value);
        let place = mistake.as_ref().map_or(place, |mistake| &mistake.place);
        let mut object = match parse::<K>(value) {
            Ok(object) => object,
            Err(why) => {
                let why = mistake.as_ref().map_or(&why, |mistake| &mistake.why);
                self.give_up(place, &format!("the {kind} is skipped: {why}"), &value.to_string());
                return;
            }
        };
        let is_slice = kind == EndpointSlice::KIND;
        if let Some(mistake) = &mistake {
            object.value = Err(mistake.why.clone().into());
            // The mistake may be in the slice's label or namespace, and then its Service is not known.
            let lacks_owner = object.parent.is_none() || value["metadata"]["namespace"].is_null();
            if is_slice && lacks_owner {
                self.note_stray_words(&value.to_string());
            }
        }
        if is_slice {
            let service =
                object.parent.as_ref().map(|parent| Name::new(&object.name.namespace, parent));
            self.services_of_slices.insert(object.name.clone(), service);
        }
        if let Some(first) = self.places.insert((K::KIND, object.name.clone()), place.to_string()) {
            let name = &object.name;
            let warning = format!("{place}: {kind} {name} is given twice; this replaces {first}");
            self.read.warnings.push(warning);
        }
        let mut changed = Changed::default();
        self.read.state.apply(Delta::Put(Box::new(object)).into(), &mut changed);
        self.read.problems.extend(changed.errors.iter().map(|why| format!("{place}: {why}")));
    }

    /// Warns of fields that a newer Kubernetes may have, and returns the first that is a mistake.
    fn check_fields<'a>(
        &mut self,
        place: &Place<'a>,
        kind: &str,
        value: &Value,
    ) -> Option<Mistake<'a>> {
        for fields::Unknown { path, name, advice } in fields::unknown(kind, value) {
            // Finding the line parses the document again, so it is done only for a message.
            let field_place = || Place {
                line: place.document.line_of(&[&place.path[..], &path].concat()),
                path: Vec::new(),
                ..*place
            };
            if let Some(advice) = advice {
                let why = Invalid::new(name, format_args!("there is no such field; {advice}"));
                return Some(Mistake { place: field_place(), why });
            }
            if self.newer_fields.len() <= MAX_WARNINGS
                && self.newer_fields.insert(format!("{kind} {name}"))
            {
                let place = field_place();
                let warning =
                    format!("{place}: the {kind} field {name} is unknown, and is ignored");
                self.read.warnings.push(warning);
            }
        }
        None
    }

    fn give_up(&mut self, place: &Place, why: &str, text: &str) {
        self.read.problems.push(format!("{place}: {why}"));
        self.note_stray_words(text);
    }

    /// Remembers the words of skipped text, because any Service that it mentions may have lost a slice.
    fn note_stray_words(&mut self, text: &str) {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-');
        self.stray_words
            .extend(words.filter(|word| word.len() <= MAX_SERVICE_NAME_LENGTH).map(String::from));
    }

    fn finish(self) -> Manifests {
        let Self { read: Manifests { mut state, problems, mut warnings }, places, .. } = self;
        state.completeness = Completeness::Partial;
        let named =
            state.services.names().filter(|name| self.stray_words.contains(name.name.as_str()));
        state.in_unreadable_input = named.cloned().collect();
        for ((kind, name), place) in &places {
            let is_given = |service: &Name| state.services.object(service).is_some();
            let why = if *kind == EndpointSlice::KIND {
                match self.services_of_slices.get(name) {
                    Some(None) => "it has no label kubernetes.io/service-name".to_owned(),
                    Some(Some(service)) if !is_given(service) => {
                        format!("its Service {service} is not given")
                    }
                    _ => continue,
                }
            } else if *kind == "Endpoints"
                && is_given(name)
                && state.slice_objects(name).next().is_none()
            {
                "only EndpointSlices are read, and its Service has none".to_owned()
            } else {
                continue;
            };
            warnings.push(format!("{place}: {kind} {name} is not used: {why}"));
        }
        if warnings.len() > MAX_WARNINGS {
            let more = warnings.len() - MAX_WARNINGS;
            warnings.truncate(MAX_WARNINGS);
            warnings.push(format!("there are {more} more warnings"));
        }
        Manifests { state, problems, warnings }
    }
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)?;
        for step in &self.path {
            if let Step::Index(index) = step {
                write!(f, " items[{index}]")?;
            }
        }
        Ok(())
    }
}

/// Parsing fails only if the object cannot even be named.
fn parse<K: Kind>(value: &Value) -> Result<Object<K>, Invalid> {
    let metadata = Metadata::deserialize(&value["metadata"])
        .map_err(|error| Invalid::new("metadata", error))?;
    let object = match serde_path_to_error::deserialize(value) {
        Ok(raw) => Object::parse(raw),
        Err(error) => Object::malformed(&metadata, Invalid::new(error.path(), error.inner())),
    };
    let is_valid =
        |name: &str| is_name(name) && !name.ends_with('.') && name == name.to_lowercase();
    if is_valid(&object.name.name) && (!K::NAMESPACED || is_valid(&object.name.namespace)) {
        return Ok(object);
    }
    let name = object.name.to_string();
    Err(Invalid::new("metadata", format_args!("{name:?} is not a valid name")))
}

/// People leave the quotes off values such as `true`, `1` and the empty string.
fn stringify_labels(object: &mut Value) {
    for pointer in ["/metadata/labels", "/metadata/annotations"] {
        let Some(map) = object.pointer_mut(pointer).and_then(Value::as_object_mut) else {
            continue;
        };
        for value in map.values_mut().filter(|value| !value.is_string()) {
            *value = if value.is_null() { "".into() } else { value.to_string().into() };
        }
    }
}
