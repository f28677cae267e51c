//! The archive's layout, and the cluster as it was when the archive was made.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;

use crate::cluster::{Changed, Completeness, EndpointSlice, Node, Service, State};
use crate::kube::Kind;
use crate::nbdb::Cache;
use crate::offline::manifest::Manifests;
use crate::rpc::protocol::{Answer, Dump};
use crate::settings::Settings;
use crate::util::Text;
use crate::writer::rows::{Derived, View};

pub(super) const OBJECTS_FOLDER: &str = "objects/";
/// Each agent's folder has its [`Dump`] in this file.
pub(super) const DUMP_FILE: &str = "state.json";
const ROOT: &str = "support-bundle";
const MAX_UNPACKED_GIB: u64 = 4;

/// The files by their paths.
#[derive(Default)]
pub struct Bundle(pub(super) BTreeMap<String, String>);

/// The cluster of a bundle, with the NB of each agent that had one.
pub struct SavedCluster {
    state: State,
    settings: Settings,
    dumps: Vec<Answer<Dump>>,
    /// The objects that could not be read.
    pub problems: Vec<String>,
}

impl Bundle {
    pub fn add(&mut self, path: &str, text: String) {
        self.0.insert(path.into(), text);
    }

    pub fn write(&self, to: impl Write) -> std::io::Result<()> {
        let mut archive = tar::Builder::new(GzEncoder::new(to, Compression::default()));
        for (path, text) in &self.0 {
            let mut header = tar::Header::new_gnu();
            header.set_size(text.len() as u64);
            header.set_mode(0o644);
            archive.append_data(&mut header, Path::new(ROOT).join(path), text.as_bytes())?;
        }
        archive.into_inner()?.finish()?.flush()
    }

    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || {
            let unpacked = GzDecoder::new(File::open(path)?).take(MAX_UNPACKED_GIB << 30);
            let mut bundle = Self::default();
            for entry in tar::Archive::new(unpacked).entries()? {
                let mut entry = entry?;
                let path = entry.path()?.into_owned();
                let Ok(inner) = path.strip_prefix(ROOT) else { continue };
                let inner = inner.to_string_lossy();
                // macOS adds a hidden twin of each file when it packs a folder again.
                let is_needed = (inner.starts_with(OBJECTS_FOLDER) || inner.ends_with(DUMP_FILE))
                    && !inner.contains("/.");
                if is_needed && entry.header().entry_type().is_file() {
                    bundle.add(&inner, std::io::read_to_string(&mut entry)?);
                }
            }
            ensure!(!bundle.0.is_empty(), "it has no folder {ROOT}/{OBJECTS_FOLDER}");
            Ok(bundle)
        };
        read().with_context(|| {
            format!(
                "cannot read {} as a support bundle, a .tar.gz of at most {MAX_UNPACKED_GIB} GiB",
                path.display()
            )
        })
    }

    /// The settings of an agent that writes NB, as flags by their keys.
    pub fn settings(&self) -> anyhow::Result<BTreeMap<String, String>> {
        for dump in self.dumps() {
            let dump = dump?;
            if !dump.nodes.is_empty() {
                return Ok(dump.body.settings);
            }
        }
        bail!("no agent with an NB had answered when the bundle was made")
    }

    fn dumps(&self) -> impl Iterator<Item = anyhow::Result<Answer<Dump>>> {
        let files = self.0.iter().filter(|(path, _)| path.ends_with(DUMP_FILE));
        files.map(|(path, text)| {
            serde_json::from_str(text).with_context(|| format!("cannot read {path} in the bundle"))
        })
    }

    pub fn open(&self, settings: Settings) -> anyhow::Result<SavedCluster> {
        // Without one of these, every row would seem to be left over.
        for plural in [Service::PLURAL, EndpointSlice::PLURAL, Node::PLURAL] {
            let file = format!("{OBJECTS_FOLDER}{plural}.json");
            ensure!(
                self.0.contains_key(&file),
                "the bundle lacks {file}; its missing.txt says why"
            );
        }
        let objects = self.0.iter().filter(|(path, _)| path.starts_with(OBJECTS_FOLDER));
        let Manifests { mut state, problems, .. } = Manifests::from_texts(
            objects.map(|(path, text)| (path.as_str(), text.as_str())),
            &settings,
        )?;
        state.completeness = Completeness::AllServices;
        let mut dumps = Vec::<Answer<Dump>>::new();
        for dump in self.dumps() {
            let dump = dump?;
            // Several agents may follow one central NB.
            if !dump.nodes.is_empty() && dumps.iter().all(|other| other.nodes != dump.nodes) {
                dumps.push(dump);
            }
        }
        Ok(SavedCluster { state, settings, dumps, problems })
    }
}

impl SavedCluster {
    pub fn nodes(&self) -> Vec<Text> {
        self.state.linux_nodes().map(Text::from).collect()
    }

    /// Looks at each NB as its agent saw it.
    pub fn ask<T>(&mut self, look: impl Fn(View) -> T) -> anyhow::Result<Vec<Answer<T>>> {
        let mut answers = Vec::new();
        for Answer { nodes, body: dump } in &self.dumps {
            let cache =
                &Cache::from_json(&dump.nb).context("cannot read the rows in the bundle")?;
            self.state.set_liveness(dump.ejections.clone().into(), &mut Changed::default());
            let derived = Derived::new(&self.state, cache, &self.settings);
            answers.push(Answer {
                nodes: nodes.clone(),
                body: look(derived.view(&self.state, cache, &self.settings)),
            });
        }
        Ok(answers)
    }
}
