//! Where a server of the agent's listens.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use tokio::net::TcpListener;

#[derive(Debug, Clone, Copy)]
pub enum Listen {
    /// The server listens on every address of both families, or of IPv4 alone on a host without IPv6.
    Port(u16),
    Socket(SocketAddr),
}

impl Listen {
    pub fn open(self) -> std::io::Result<TcpListener> {
        let choices: &[SocketAddr] = match self {
            Self::Port(port) => {
                &[(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()]
            }
            Self::Socket(socket) => &[socket],
        };
        let listener = std::net::TcpListener::bind(choices)?;
        listener.set_nonblocking(true)?;
        TcpListener::from_std(listener)
    }
}

impl FromStr for Listen {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Ok(port) = text.parse::<u16>() {
            return Ok(Self::Port(port));
        }
        text.parse().map(Self::Socket).map_err(|_| "write PORT or IP:PORT, with IPv6 in brackets")
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Port(port) => write!(f, "port {port}"),
            Self::Socket(socket) => socket.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_alone_or_with_an_address_is_read() {
        for (text, read) in [
            ("9480", Some("port 9480")),
            ("[::1]:1", Some("[::1]:1")),
            (":9480", None),
            ("70000", None),
        ] {
            let shown = text.parse::<Listen>().ok().map(|listen| listen.to_string());
            assert_eq!(shown.as_deref(), read);
        }
    }
}
