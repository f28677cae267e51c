//! Bounds what idle clients can hold of the agent's servers.
//!
//! A cap alone would let idle connections shut real checks out. So at the cap, the connection that has
//! been idle for longest makes room.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use axum::serve::Listener;
use futures::FutureExt;
use futures::future::{BoxFuture, Fuse, FusedFuture};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

const MAX_OPEN: usize = 128;
/// No request takes this long to answer.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// A real client has sent its request by then, so only a connection that is idle for longer makes room.
const MIN_IDLE: Duration = Duration::from_millis(100);

/// When a connection last carried data. `None` tells the connection to close, to make room for another.
type Activity = watch::Sender<Option<Instant>>;

/// The open connections of some listeners, which share one cap. Clones share them.
#[derive(Clone, Default)]
pub struct Connections(Arc<Mutex<Vec<Weak<Activity>>>>);

pub struct BoundedListener {
    listener: TcpListener,
    connections: Connections,
    /// A connection that waits for room.
    accepted: Option<(TcpStream, SocketAddr)>,
}

pub struct Connection {
    pub stream: TcpStream,
    activity: Arc<Activity>,
    closing: Fuse<BoxFuture<'static, ()>>,
}

impl Connections {
    pub fn bound(&self, listener: TcpListener) -> BoundedListener {
        BoundedListener { listener, connections: self.clone(), accepted: None }
    }

    /// Registers a connection, unless all the others are busy.
    fn try_admit(&self) -> Option<Arc<Activity>> {
        let mut open = self.0.lock().ok()?;
        open.retain(|weak| weak.upgrade().is_some_and(|activity| activity.borrow().is_some()));
        if open.len() >= MAX_OPEN {
            let idlest =
                open.iter().filter_map(Weak::upgrade).min_by_key(|activity| *activity.borrow())?;
            if idlest.borrow().is_some_and(|last| last.elapsed() < MIN_IDLE) {
                return None;
            }
            idlest.send_replace(None);
        }
        let activity = Arc::new(Activity::new(Some(Instant::now())));
        open.push(Arc::downgrade(&activity));
        Some(activity)
    }
}

impl Listener for BoundedListener {
    type Io = Connection;
    type Addr = SocketAddr;

    /// Safe to cancel.
    async fn accept(&mut self) -> (Connection, SocketAddr) {
        loop {
            if self.accepted.is_none() {
                self.accepted = Some(Listener::accept(&mut self.listener).await);
            }
            if let Some(activity) = self.connections.try_admit()
                && let Some((stream, client)) = self.accepted.take()
            {
                let closing = until_idle(activity.subscribe()).boxed().fuse();
                return (Connection { stream, activity, closing }, client);
            }
            sleep(MIN_IDLE / 10).await;
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}

/// Waits until a connection has been idle for too long, or is told to make room.
async fn until_idle(mut activity: watch::Receiver<Option<Instant>>) {
    while activity.borrow_and_update().is_some() {
        if !matches!(timeout(IDLE_TIMEOUT, activity.changed()).await, Ok(Ok(()))) {
            return;
        }
    }
}

impl Connection {
    /// Runs one read or write, unless the connection is to be closed.
    fn transfer<T>(
        &mut self,
        context: &mut Context,
        operation: impl FnOnce(Pin<&mut TcpStream>, &mut Context) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if self.closing.is_terminated() || self.closing.poll_unpin(context).is_ready() {
            return Poll::Ready(Err(ErrorKind::TimedOut.into()));
        }
        let outcome = operation(Pin::new(&mut self.stream), context);
        if outcome.is_ready() {
            self.activity.send_modify(|activity| {
                // A connection that has been told to make room stays so.
                if let Some(last) = activity {
                    *last = Instant::now();
                }
            });
        }
        outcome
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.get_mut().transfer(context, |stream, context| stream.poll_read(context, buffer))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().transfer(context, |stream, context| stream.poll_write(context, bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().stream).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().stream).poll_shutdown(context)
    }
}

impl tonic::transport::server::Connected for Connection {
    type ConnectInfo = ();

    fn connect_info(&self) {}
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_connection_that_stays_idle_is_closed() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let _client = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut connection, _) = Connections::default().bound(listener).accept().await;
        let start = Instant::now();
        assert_eq!(connection.read(&mut [0]).await.unwrap_err().kind(), ErrorKind::TimedOut);
        assert_eq!(start.elapsed().as_secs(), IDLE_TIMEOUT.as_secs());
    }
}
