//! One live connection: keepalive, and the transport under `jsonrpsee`.
//!
//! `jsonrpsee` keeps no order between replies and notifications, so it gets only the small
//! replies. Everything that feeds the cache is handed out, in order, by [`Connection::next_item`].

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use jsonrpsee::core::client::{
    self, Client, ClientT, ReceivedMessage, TransportReceiverT, TransportSenderT,
};
use jsonrpsee::core::traits::ToRpcParams;
use serde::de::DeserializeOwned;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{Instant, timeout_at};
use tokio_util::codec::FramedRead;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::Error;
use super::frame::{Frames, MAX_MESSAGE_BYTES};
use super::message::{Message, WatchItem};
use super::remote::Stream;

/// How long a live server may take over one request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
const READ_SIZE: usize = 256 << 10;

/// Sends requests on a connection for as long as it lasts.
#[derive(Clone)]
pub struct Caller {
    client: Arc<Client>,
    hang_up: CancellationToken,
}

impl Caller {
    pub async fn call<T: DeserializeOwned>(
        &self,
        method: &str,
        parameters: Box<RawValue>,
    ) -> Result<T, Error> {
        let reply = self.client.request(method, Parameters(parameters)).await;
        reply.map_err(|error| match error {
            client::Error::Call(error) => Error::Protocol(error.message().into()),
            client::Error::ParseError(error) => error.into(),
            client::Error::RequestTimeout => Error::Silent(REQUEST_TIMEOUT),
            _ => Error::Closed,
        })
    }

    /// Ends the connection.
    pub fn hang_up(&self) {
        self.hang_up.cancel();
    }
}

pub struct Connection {
    pub caller: Caller,
    /// The silence after which an `echo` goes out. After as much again, the server is given up.
    pub timeout: Duration,
    frames: FramedRead<ReadHalf<Stream>, Frames>,
    outgoing: UnboundedSender<String>,
    replies: UnboundedSender<String>,
    backlog: VecDeque<WatchItem>,
    quiet_since: Instant,
    probing: bool,
    _writer: AbortOnDropHandle<std::io::Result<()>>,
}

impl Connection {
    pub fn new(stream: Stream, timeout: Duration) -> Self {
        let (reader, writer) = tokio::io::split(stream);
        let (outgoing, queue) = unbounded_channel();
        let (replies, inbox) = unbounded_channel();
        let client = Client::builder()
            .request_timeout(REQUEST_TIMEOUT)
            .build_with_tokio(Requests(outgoing.clone()), Replies(inbox));
        Self {
            caller: Caller { client: Arc::new(client), hang_up: CancellationToken::new() },
            timeout,
            frames: FramedRead::with_capacity(reader, Frames::new(MAX_MESSAGE_BYTES), READ_SIZE),
            outgoing,
            replies,
            backlog: VecDeque::new(),
            quiet_since: Instant::now(),
            probing: false,
            // The server stops reading while it has output to send, so writing cannot wait on
            // reading.
            _writer: AbortOnDropHandle::new(tokio::spawn(write(queue, writer))),
        }
    }

    /// Sends a request whose reply, if it matters, comes from [`Self::next_item`].
    pub fn send(&self, id: &str, method: &str, parameters: Value) {
        self.queue(json!({"id": id, "method": method, "params": parameters}).to_string());
    }

    /// Makes a request, and keeps any watch event that arrives before its reply.
    pub async fn call<T: DeserializeOwned>(
        &mut self,
        method: &str,
        parameters: Value,
    ) -> Result<T, Error> {
        let caller = self.caller.clone();
        let mut reply = std::pin::pin!(caller.call(method, to_raw_value(&parameters)?));
        loop {
            tokio::select! {
                biased;
                item = self.read() => self.backlog.push_back(item?),
                reply = &mut reply => return reply,
            }
        }
    }

    /// Waits for the next watch event. Replies are delivered only while this is awaited. Safe to cancel.
    pub async fn next_item(&mut self) -> Result<WatchItem, Error> {
        match self.backlog.pop_front() {
            Some(item) => Ok(item),
            None => self.read().await,
        }
    }

    async fn read(&mut self) -> Result<WatchItem, Error> {
        loop {
            match Message::decode(&self.frame().await?)? {
                Message::WatchItem(item) => return Ok(item),
                Message::Echo(answer) => self.queue(answer),
                Message::Reply(reply) => self.replies.send(reply).map_err(|_| Error::Closed)?,
                Message::Other => {}
            }
        }
    }

    async fn frame(&mut self) -> Result<bytes::BytesMut, Error> {
        loop {
            let buffered = self.frames.read_buffer().len();
            let next = timeout_at(self.quiet_since + self.timeout, self.frames.next());
            let next = self.caller.hang_up.run_until_cancelled(next).await.ok_or(Error::Closed)?;
            self.quiet_since = Instant::now();
            let was_probing = std::mem::take(&mut self.probing);
            match next {
                Ok(frame) => return frame.ok_or(Error::Closed)?,
                // Part of a long message has arrived, so the server is alive.
                Err(_) if self.frames.read_buffer().len() > buffered => {}
                Err(_) if was_probing => return Err(Error::Silent(self.timeout * 2)),
                Err(_) => {
                    self.probing = true;
                    self.send("echo", "echo", json!([]));
                }
            }
        }
    }

    /// A failed write shows at the next read, so it needs no report here.
    fn queue(&self, message: String) {
        self.outgoing.send(message).ok();
    }
}

async fn write(
    mut queue: UnboundedReceiver<String>,
    mut to: WriteHalf<Stream>,
) -> std::io::Result<()> {
    while let Some(message) = queue.recv().await {
        to.write_all(message.as_bytes()).await?;
        to.flush().await?;
    }
    Ok(())
}

struct Parameters(Box<RawValue>);

impl ToRpcParams for Parameters {
    fn to_rpc_params(self) -> Result<Option<Box<RawValue>>, serde_json::Error> {
        Ok(Some(self.0))
    }
}

struct Requests(UnboundedSender<String>);

impl TransportSenderT for Requests {
    type Error = Error;

    /// OVSDB speaks JSON-RPC 1.0, and hangs up on a `jsonrpc` member.
    async fn send(&mut self, mut request: String) -> Result<(), Error> {
        const VERSION: &str = r#""jsonrpc":"2.0","#;
        if let Some(at) = request.find(VERSION) {
            request.drain(at..at + VERSION.len());
        }
        self.0.send(request).map_err(|_| Error::Closed)
    }
}

struct Replies(UnboundedReceiver<String>);

impl TransportReceiverT for Replies {
    type Error = Error;

    async fn receive(&mut self) -> Result<ReceivedMessage, Error> {
        self.0.recv().await.map(ReceivedMessage::Text).ok_or(Error::Closed)
    }
}
