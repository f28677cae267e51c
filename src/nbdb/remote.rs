//! Addresses in OVN's own syntax, and the sockets behind them.

use std::fmt;
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::str::FromStr;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};

use super::{Error, TlsFiles};

const DEFAULT_PORT: u16 = 6641;

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

pub type Stream = Box<dyn Duplex>;

/// Where a server listens.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Remote {
    /// `unix:PATH`
    Unix(PathBuf),
    /// `tcp:HOST:PORT`
    Tcp(String, u16),
    /// `ssl:HOST:PORT`
    Ssl(String, u16),
}

impl Remote {
    pub(super) async fn connect(&self, tls: Option<&TlsFiles>) -> Result<Stream, Error> {
        match self {
            Self::Unix(path) => Ok(Box::new(UnixStream::connect(path).await?)),
            Self::Tcp(host, port) => Ok(Box::new(tcp(host, *port).await?)),
            Self::Ssl(host, port) => {
                let files =
                    tls.ok_or_else(|| Error::Tls("no key and certificates given".into()))?;
                let connector = files.load()?;
                Ok(Box::new(connector.connect(host, tcp(host, *port).await?).await?))
            }
        }
    }
}

async fn tcp(host: &str, port: u16) -> std::io::Result<TcpStream> {
    let stream = TcpStream::connect((host, port)).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

fn host_and_port(text: &str) -> Option<(String, u16)> {
    let (host, port) = match text.strip_prefix('[') {
        Some(rest) => {
            let (host, port) = rest.split_once(']')?;
            host.parse::<Ipv6Addr>().ok()?;
            (host, port)
        }
        None => text.split_at(text.find(':').unwrap_or(text.len())),
    };
    if host.is_empty() {
        return None;
    }
    let port = if port.is_empty() { DEFAULT_PORT } else { port.strip_prefix(':')?.parse().ok()? };
    Some((host.to_owned(), port))
}

impl FromStr for Remote {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let remote = match text.trim().split_once(':') {
            Some(("unix", path)) if !path.is_empty() => Some(Self::Unix(path.into())),
            Some(("tcp", rest)) => host_and_port(rest).map(|(host, port)| Self::Tcp(host, port)),
            Some(("ssl", rest)) => host_and_port(rest).map(|(host, port)| Self::Ssl(host, port)),
            _ => None,
        };
        remote.ok_or_else(|| {
            "write unix:PATH, tcp:IP:PORT or ssl:IP:PORT, with IPv6 in brackets".into()
        })
    }
}

impl fmt::Display for Remote {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (scheme, host, port) = match self {
            Self::Unix(path) => return write!(f, "unix:{}", path.display()),
            Self::Tcp(host, port) => ("tcp", host, port),
            Self::Ssl(host, port) => ("ssl", host, port),
        };
        if host.contains(':') {
            write!(f, "{scheme}:[{host}]:{port}")
        } else {
            write!(f, "{scheme}:{host}:{port}")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_ovn_reads_them() {
        for (text, read) in [
            ("unix:/run/nb.sock", Some("unix:/run/nb.sock")),
            (" tcp:127.0.0.1", Some("tcp:127.0.0.1:6641")),
            ("ssl:[::1]:9641", Some("ssl:[::1]:9641")),
            ("tcp:nb.example:1", Some("tcp:nb.example:1")),
            ("tcp:::1:6641", None),
            ("tcp:127.0.0.1:70000", None),
            ("/run/nb.sock", None),
            ("unix:", None),
        ] {
            let shown = text.parse::<Remote>().ok().map(|remote| remote.to_string());
            assert_eq!(shown.as_deref(), read);
        }
    }
}
