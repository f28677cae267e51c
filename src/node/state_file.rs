//! The files in `--state-dir`, from which a node agent restarts without the API server.

use std::io::{self, ErrorKind, Write};
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;
use futures::FutureExt;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tracing::warn;

use crate::util::Deduper;

/// Raise this when an earlier file would be read without an error, but wrongly.
const FORMAT: u32 = 2;
pub const RULES_FILE: &str = "rules.json";
pub const ADDRESSES_FILE: &str = "addresses.json";
pub const PASSING_FILE: &str = "passing.json";
pub const TRAFFIC_FILE: &str = "traffic.json";
/// After a save, the next one waits this many times as long as the encoding took. So saving takes
/// a hundredth of a core at most, however much there is.
const PAUSE_RATIO: u32 = 100;
const MIN_PAUSE: Duration = Duration::from_millis(200);

/// The folder, and whose state belongs there.
#[derive(Clone)]
pub struct StateDir {
    pub path: PathBuf,
    pub cluster: String,
    pub node: String,
}

/// A file's contents: the state, and what tells whether this node agent may use it.
#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    cluster: String,
    node: String,
    state: T,
}

pub struct StateFile<T> {
    dir: StateDir,
    path: PathBuf,
    is_dirty: bool,
    next_save: Instant,
    /// Writes run on another thread, so that a hung disk holds up nothing else.
    writing: Option<JoinHandle<io::Result<()>>>,
    errors: Deduper<(), String>,
    state: PhantomData<T>,
}

impl StateDir {
    pub fn file<T>(&self, name: &str) -> StateFile<T> {
        StateFile {
            dir: self.clone(),
            path: self.path.join(name),
            is_dirty: false,
            next_save: Instant::now(),
            writing: None,
            errors: Deduper::default(),
            state: PhantomData,
        }
    }
}

pub fn remove_state(dir: &Path) -> io::Result<()> {
    for path in [RULES_FILE, ADDRESSES_FILE, PASSING_FILE, TRAFFIC_FILE].map(|name| dir.join(name))
    {
        for path in [draft_path(&path), path] {
            if let Err(error) = std::fs::remove_file(path)
                && error.kind() != ErrorKind::NotFound
            {
                return Err(error);
            }
        }
    }
    Ok(())
}

impl<T: Serialize + DeserializeOwned> StateFile<T> {
    /// Returns `None` if the file is missing, torn or another node's. The node agent then starts as usual.
    pub fn load(&self) -> Option<T> {
        if !self.path.exists() {
            return None;
        }
        self.read().inspect_err(|why| warn!("ignoring {}: {why}", self.path.display())).ok()
    }

    fn read(&self) -> anyhow::Result<T> {
        let bytes = std::fs::read(&self.path)?;
        let Envelope { format, cluster, node, state: IgnoredAny } = serde_json::from_slice(&bytes)?;
        ensure!(format == FORMAT, "it has format {format}, and this version reads {FORMAT}");
        ensure!(cluster == self.dir.cluster, "it is of another cluster");
        ensure!(node == self.dir.node, "it is of the node {node}");
        Ok(serde_json::from_slice::<Envelope<T>>(&bytes)?.state)
    }

    pub fn mark_dirty(&mut self) {
        self.is_dirty = true;
    }

    /// When to call [`Self::save`] again for the changes that it has put off.
    pub fn next_save(&self) -> Option<Instant> {
        if self.is_dirty { Some(self.next_save.max(Instant::now() + MIN_PAUSE)) } else { None }
    }

    /// Saves `state` if it has changed and the last save is long enough ago. Call it regularly.
    pub fn save(&mut self, state: &T) {
        self.collect_finished_write();
        let start = Instant::now();
        if !self.is_dirty || self.writing.is_some() || start < self.next_save {
            return;
        }
        let encoded = self.encode(state);
        self.is_dirty = false;
        self.next_save = Instant::now() + MIN_PAUSE.max(start.elapsed() * PAUSE_RATIO);
        let path = self.path.clone();
        self.writing = Some(tokio::task::spawn_blocking(move || replace(&path, &encoded?)));
    }

    /// Logs the error of a write that has ended, and marks the state dirty so that the write is tried again.
    fn collect_finished_write(&mut self) {
        let Some(writing) = self.writing.take_if(|writing| writing.is_finished()) else { return };
        let mut errors = Vec::new();
        if let Some(Ok(Err(error))) = writing.now_or_never() {
            self.is_dirty = true;
            errors.push(error.to_string());
        }
        for error in self.errors.fresh(&(), errors) {
            warn!("cannot write {}: {error}; change --state-dir", self.path.display());
        }
    }

    /// Saves the changes that [`Self::save`] has put off, unless the disk is still busy.
    pub fn save_at_exit(&self, state: &T) {
        if self.is_dirty && self.writing.as_ref().is_none_or(JoinHandle::is_finished) {
            self.encode(state).and_then(|bytes| replace(&self.path, &bytes)).ok();
        }
    }

    fn encode(&self, state: &T) -> io::Result<Vec<u8>> {
        let StateDir { cluster, node, .. } = self.dir.clone();
        Ok(serde_json::to_vec(&Envelope { format: FORMAT, cluster, node, state })?)
    }
}

/// A reader finds the old file or the new one. There is no fsync, since a file that a power cut has
/// torn only means an ordinary start.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if let Some(folder) = path.parent() {
        std::fs::create_dir_all(folder)?;
    }
    std::fs::File::create(draft_path(path))?.write_all(bytes)?;
    std::fs::rename(draft_path(path), path)
}

fn draft_path(path: &Path) -> PathBuf {
    path.with_extension("new")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_whole_file_of_this_format_cluster_and_node_is_read() {
        let folder = tempfile::tempdir().unwrap();
        let dir =
            StateDir { path: folder.path().join("new"), cluster: "c".into(), node: "n1".into() };
        let mut file = dir.file::<Vec<u32>>(RULES_FILE);
        assert_eq!(file.load(), None);
        file.mark_dirty();
        file.save(&vec![7]);
        file.writing.take().unwrap().await.unwrap().unwrap();
        assert_eq!(file.load(), Some(vec![7]));

        let whole = std::fs::read_to_string(&file.path).unwrap();
        assert_eq!(whole, r#"{"format":2,"cluster":"c","node":"n1","state":[7]}"#);
        let torn = (0..whole.len()).map(|length| whole[..length].to_owned());
        let edits = [(":2,", ":3,"), ("\"c\"", "\"d\""), ("n1", "n2"), ("[7]", "{}")];
        for text in torn.chain(edits.map(|(from, to)| whole.replace(from, to))) {
            std::fs::write(&file.path, &text).unwrap();
            assert_eq!(file.load(), None, "{text}");
        }
        remove_state(&dir.path).unwrap();
        assert_eq!(std::fs::read_dir(&dir.path).unwrap().count(), 0);
    }
}
