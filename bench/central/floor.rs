//! The least that a cold sync could take: the two servers' own time.

use std::io::{BufReader, Write};
use std::os::unix::net::UnixStream;

use serde_json::value::RawValue;

use crate::Bench;
use crate::measure::{SLICES, copy, seconds_of};
use crate::support::*;

/// The same as the agent's.
const PAGE_SIZE: usize = 500;

/// In seconds.
pub struct Floor {
    pub list: f64,
    pub replay: f64,
}

impl Floor {
    /// `requests` are those that the agent sent to NB in a cold sync.
    pub fn of(bench: &Bench, requests: &[u8]) -> Self {
        let (list, pages) = seconds_of(|| list(&bench.kube));
        assert!(pages > 2 * bench.services / PAGE_SIZE, "only {pages} pages were listed");
        Self { list, replay: replay(requests, &copy(&bench.topology)) }
    }

    pub fn seconds(&self) -> f64 {
        self.list + self.replay
    }
}

/// Lists the three kinds at once, reads only each page's token, and counts the pages.
fn list(kube: &Kube) -> usize {
    let pages = async |path: &str| {
        let (mut token, mut pages) = (String::new(), 1);
        loop {
            let request = get(&format!("{path}?limit={PAGE_SIZE}&continue={token}"));
            let page = kube.client.request_text(request).await.unwrap();
            let Some((_, rest)) = page[..page.len().min(1000)].split_once(r#""continue":""#) else {
                return pages;
            };
            (token, pages) = (rest.split('"').next().unwrap().into(), pages + 1);
        }
    };
    let kinds = [SLICES, "/api/v1/services", "/api/v1/nodes"];
    kube.runtime.block_on(futures::future::join_all(kinds.map(pages))).into_iter().sum()
}

/// The seconds that a server takes over the transactions among some recorded requests.
fn replay(requests: &[u8], nb: &Nb) -> f64 {
    let messages = serde_json::Deserializer::from_slice(requests)
        .into_iter::<&RawValue>()
        .map(|message| message.unwrap().get());
    let transactions: Vec<_> =
        messages.filter(|text| text.contains(r#""method":"transact""#)).collect();
    let mut stream = UnixStream::connect(nb.database.folder.path().join("sock")).unwrap();
    let mut replies =
        serde_json::Deserializer::from_reader(BufReader::new(stream.try_clone().unwrap()))
            .into_iter::<Box<RawValue>>();
    let mut call = |request: &str| {
        stream.write_all(request.as_bytes()).unwrap();
        assert!(!replies.next().unwrap().unwrap().get().contains(r#""error":""#));
    };
    call(r#"{"id":0,"method":"lock","params":["ovn_nb_agent_writer"]}"#);
    seconds_of(|| transactions.into_iter().for_each(call)).0
}
