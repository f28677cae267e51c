//! Notes when NB commits changes to load balancers.

use std::io::{BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{Nb, setting};

const NB: &str = "OVN_Northbound";

pub struct Monitor {
    stream: UnixStream,
    updates: Receiver<(Instant, String)>,
}

impl Monitor {
    /// Follows the load balancers that meet any of the conditions, from now on.
    fn start(socket: &Path, database: &str, conditions: Value) -> Self {
        let mut stream = UnixStream::connect(socket).unwrap();
        let select = json!({"initial": false});
        let rows = json!([{"columns": ["name", "vips"], "where": conditions, "select": select}]);
        let parameters = json!([database, null, {"Load_Balancer": rows}]);
        let request = json!({"id": 1, "method": "monitor_cond", "params": parameters});
        stream.write_all(request.to_string().as_bytes()).unwrap();
        let (reader, (sender, updates)) = (BufReader::new(stream.try_clone().unwrap()), channel());
        std::thread::spawn(move || {
            let messages = serde_json::Deserializer::from_reader(reader)
                .into_iter::<Box<RawValue>>()
                .map_while(Result::ok);
            messages
                .map(|message| sender.send((Instant::now(), message.to_string())))
                .take_while(Result::is_ok)
                .count()
        });
        updates.recv().unwrap();
        Self { stream, updates }
    }

    pub fn at(socket: &Path, database: &str) -> Self {
        Self::start(socket, database, json!([true]))
    }

    pub fn of_all(nb: &Nb) -> Self {
        Self::at(&nb.database.folder.path().join("sock"), NB)
    }

    /// Follows the rows with this key and value in `external_ids`.
    pub fn marked(nb: &Nb, key: &str, value: &str) -> Self {
        let conditions = json!([["external_ids", "includes", ["map", [[key, value]]]]]);
        Self::start(&nb.database.folder.path().join("sock"), NB, conditions)
    }

    /// When each of the updates came that have not been taken.
    pub fn waiting(&self) -> impl Iterator<Item = Instant> {
        self.updates.try_iter().map(|(when, _)| when)
    }

    /// Each update with when it came, until none has come for `PATIENCE` seconds.
    pub fn updates(&self) -> impl Iterator<Item = (Instant, String)> {
        let patience = Duration::from_secs(setting("PATIENCE", 90));
        std::iter::from_fn(move || self.updates.recv_timeout(patience).ok())
    }

    /// When the next update with these words came.
    pub fn next(&self, words: &str) -> Instant {
        let found = self.updates().find(|(_, update)| update.contains(words));
        found.unwrap_or_else(|| panic!("no update had {words}")).0
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.stream.shutdown(std::net::Shutdown::Both).ok();
    }
}
