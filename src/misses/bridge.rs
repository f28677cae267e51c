//! A connection to the integration bridge, on which the agent hears the packets that ACLs log.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::time::timeout;
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

use super::openflow;
pub use super::openflow::Message;
use crate::util::openflow::framing;

/// How long the bridge may take to accept the agent.
const GREETING_TIME: Duration = Duration::from_secs(5);

pub type Connection = FramedRead<UnixStream, LengthDelimitedCodec>;

/// Returns a connection once the bridge has accepted the agent's subscription.
pub async fn connect(socket: &Path) -> anyhow::Result<Connection> {
    timeout(GREETING_TIME, greet(socket)).await.context("it does not answer")?
}

async fn greet(socket: &Path) -> anyhow::Result<Connection> {
    let mut connection = FramedRead::new(UnixStream::connect(socket).await?, framing());
    connection.get_mut().write_all(&openflow::greeting()).await?;
    loop {
        match receive(&mut connection).await? {
            Message::Config { flags } => {
                connection.get_mut().write_all(&openflow::subscription(flags)).await?
            }
            Message::FlowsRemoved(_) => return Ok(connection),
            Message::Error { kind, code } => {
                bail!(
                    "it gave the OpenFlow error {kind}.{code}; it must allow OpenFlow 1.4, and be Open vSwitch 3.0 or later"
                )
            }
            Message::EchoRequest(_) | Message::Logged { .. } | Message::Other => {}
        }
    }
}

/// Safe to cancel.
pub async fn receive(connection: &mut Connection) -> anyhow::Result<Message> {
    let bytes = connection.next().await.context("it has closed the connection")??;
    // A copy, so that a held packet does not keep the whole read buffer.
    openflow::parse(bytes.to_vec().into()).context("it sent a malformed message")
}
