//! Notes when NB commits changes to load balancers.

use std::io::{BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{Nb, setting};

pub struct Monitor {
    stream: UnixStream,
    pub updates: Receiver<(Instant, String)>,
}

impl Monitor {
    /// Follows the load balancers that meet any of the conditions, from now on.
    pub fn start(nb: &Nb, conditions: Value) -> Self {
        let mut stream = UnixStream::connect(nb.database.folder.path().join("sock")).unwrap();
        let request = json!({"Load_Balancer": [{"columns": ["name", "vips"], "where": conditions, "select": {"initial": false}}]});
        write!(
            stream,
            "{}",
            json!({"id": 1, "method": "monitor_cond", "params": ["OVN_Northbound", null, request]})
        )
        .unwrap();
        let (reader, (sender, updates)) = (BufReader::new(stream.try_clone().unwrap()), channel());
        std::thread::spawn(move || {
            let messages = serde_json::Deserializer::from_reader(reader)
                .into_iter::<Value>()
                .map_while(Result::ok);
            messages
                .map(|message| sender.send((Instant::now(), message.to_string())))
                .take_while(Result::is_ok)
                .count()
        });
        updates.recv().unwrap();
        Self { stream, updates }
    }

    /// Follows the rows with this key and value in `external_ids`.
    pub fn marked(nb: &Nb, key: &str, value: &str) -> Self {
        Self::start(nb, json!([["external_ids", "includes", ["map", [[key, value]]]]]))
    }

    /// When the next update with these words came.
    pub fn next(&self, words: &str) -> Instant {
        let patience = Duration::from_secs(setting("PATIENCE", 90));
        let mut updates = std::iter::from_fn(|| self.updates.recv_timeout(patience).ok());
        updates
            .find(|(_, update)| update.contains(words))
            .unwrap_or_else(|| panic!("no update had {words}"))
            .0
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.stream.shutdown(std::net::Shutdown::Both).ok();
    }
}
