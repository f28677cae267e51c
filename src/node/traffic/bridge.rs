//! A connection to the integration bridge, on which the agent reads statistics.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, bail};
use bytes::{Buf, Bytes, TryGetError};
use futures::StreamExt;
use itertools::Itertools;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

use super::flows::{Filter, Flow, FlowKey, group_request, take_flow, take_group};
use crate::util::openflow::{
    Header, OFPT_ECHO_REPLY, OFPT_ECHO_REQUEST, OFPT_ERROR, OFPT_HELLO, OFPT_MULTIPART_REPLY,
    framing, message, take, with_id,
};

const OFPMPF_REPLY_MORE: u16 = 1;
/// So many requests fit the socket's buffer, so that sending them does not wait for the replies to be read.
const MAX_OPEN_REQUESTS: usize = 256;

pub struct Bridge(FramedRead<UnixStream, LengthDelimitedCodec>);

#[derive(Default)]
pub struct Flows {
    pub kept: BTreeMap<FlowKey, Flow>,
    /// How many there were, with those that were not kept.
    pub seen: usize,
}

impl Bridge {
    pub async fn connect(socket: &Path) -> anyhow::Result<Self> {
        let connecting = UnixStream::connect(socket).await;
        let mut stream = connecting.with_context(|| format!("cannot open {}", socket.display()))?;
        stream.write_all(&message(OFPT_HELLO, &[])).await?;
        Ok(Self(FramedRead::new(stream, framing())))
    }

    /// Answers the bridge's echo requests, and returns once the connection is of no more use. Safe to cancel.
    pub async fn keep_open(&mut self) {
        self.next_reply().await.ok();
    }

    /// The flows of VIPs that pass these filters. Only those that `is_kept` accepts take memory.
    pub async fn flows(
        &mut self,
        filters: &[Filter],
        is_kept: impl Fn(&FlowKey, &Flow) -> bool,
    ) -> anyhow::Result<Flows> {
        let requests = filters.iter().flat_map(|filter| filter.requests()).collect_vec();
        let mut flows = Flows::default();
        let take_one = |entries: &mut Bytes| {
            let flow = take_flow(entries)?;
            flows.seen += usize::from(flow.is_some());
            flows.kept.extend(flow.filter(|(key, flow)| is_kept(key, flow)));
            Ok(())
        };
        self.ask(&requests, take_one).await?;
        Ok(flows)
    }

    /// The packets of each bucket of these groups. A group that has gone is left out.
    pub async fn buckets(&mut self, groups: &[u32]) -> anyhow::Result<BTreeMap<u32, Vec<u64>>> {
        let requests = groups.iter().copied().map(group_request).collect_vec();
        let mut buckets = BTreeMap::new();
        let take_one = |entries: &mut Bytes| {
            buckets.extend([take_group(entries)?]);
            Ok(())
        };
        self.ask(&requests, take_one).await?;
        Ok(buckets)
    }

    /// Sends multipart requests, and has `take_one` take each entry of their replies.
    async fn ask(
        &mut self,
        requests: &[Vec<u8>],
        mut take_one: impl FnMut(&mut Bytes) -> Result<(), TryGetError>,
    ) -> anyhow::Result<()> {
        for batch in requests.chunks(MAX_OPEN_REQUESTS) {
            self.0.get_mut().write_all(&batch.concat()).await?;
            let mut open = batch.len();
            while open > 0 {
                let mut reply = self.next_reply().await?;
                let _kind = reply.try_get_u16()?;
                if reply.try_get_u16()? & OFPMPF_REPLY_MORE == 0 {
                    open -= 1;
                }
                take(&mut reply, 4)?;
                while reply.has_remaining() {
                    take_one(&mut reply).context("it sent a malformed message")?;
                }
            }
        }
        Ok(())
    }

    /// The body of the next multipart reply.
    async fn next_reply(&mut self) -> anyhow::Result<Bytes> {
        loop {
            let mut bytes = self.0.next().await.context("it has closed the connection")??.freeze();
            let Header { kind, id } = Header::take_from(&mut bytes)?;
            match kind {
                OFPT_MULTIPART_REPLY => return Ok(bytes),
                OFPT_ECHO_REQUEST => {
                    self.0.get_mut().write_all(&with_id(OFPT_ECHO_REPLY, id, &bytes)).await?;
                }
                OFPT_ERROR => {
                    let kind = bytes.try_get_u16()?;
                    let code = bytes.try_get_u16()?;
                    bail!("it gave the OpenFlow error {kind}.{code}; it must allow OpenFlow 1.4");
                }
                _ => {}
            }
        }
    }
}
