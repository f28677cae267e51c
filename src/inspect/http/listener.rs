//! One port for plain HTTP, which kubelets and Prometheus use, and for TLS, which tokens need.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::connect_info::Connected;
use axum::serve::{IncomingStream, Listener};
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;

use crate::util::connections::{BoundedListener, Connection, Connections};
use crate::util::{AGENT, tls};

/// The first byte of a TLS handshake (RFC 8446, section 5.1). No HTTP method starts with it.
const TLS_HANDSHAKE: u8 = 22;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

type Stream = Either<BufReader<Connection>, TlsStream<BufReader<Connection>>>;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Transport {
    Plain,
    Tls,
}

pub struct DualListener {
    listener: BoundedListener,
    tls: TlsAcceptor,
    /// Handshakes run side by side, so that a silent client holds up no other.
    handshakes: JoinSet<Option<(Stream, Transport)>>,
}

impl DualListener {
    /// The certificate is made here and never stored, since the API server's proxy checks none.
    pub fn new(listener: TcpListener) -> anyhow::Result<Self> {
        let self_signed = rcgen::generate_simple_self_signed([AGENT.to_owned()])?;
        let key = PrivateKeyDer::Pkcs8(self_signed.signing_key.serialize_der().into());
        let config = ServerConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![self_signed.cert.into()], key)?;
        let listener = Connections::default().bound(listener);
        Ok(Self { listener, tls: Arc::new(config).into(), handshakes: JoinSet::new() })
    }
}

/// Tells TLS from plain HTTP by the first byte, and completes the handshake if there is one.
async fn open(connection: Connection, tls: TlsAcceptor) -> io::Result<(Stream, Transport)> {
    let mut stream = BufReader::with_capacity(1, connection);
    if stream.fill_buf().await? != [TLS_HANDSHAKE] {
        return Ok((Either::Left(stream), Transport::Plain));
    }
    Ok((Either::Right(tls.accept(stream).await?), Transport::Tls))
}

impl Listener for DualListener {
    type Io = Stream;
    type Addr = Transport;

    async fn accept(&mut self) -> (Stream, Transport) {
        loop {
            tokio::select! {
                (stream, _) = Listener::accept(&mut self.listener) => {
                    let opening = tokio::time::timeout(HANDSHAKE_TIMEOUT, open(stream, self.tls.clone()));
                    self.handshakes.spawn(async { opening.await.ok()?.ok() });
                }
                Some(opened) = self.handshakes.join_next() => if let Ok(Some(opened)) = opened {
                    return opened;
                },
            }
        }
    }

    fn local_addr(&self) -> io::Result<Transport> {
        Ok(Transport::Plain)
    }
}

impl Connected<IncomingStream<'_, DualListener>> for Transport {
    fn connect_info(stream: IncomingStream<'_, DualListener>) -> Self {
        *stream.remote_addr()
    }
}
