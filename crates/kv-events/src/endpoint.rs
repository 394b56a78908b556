//! Where a socket listens.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
    str::FromStr,
};

/// An address to listen on, parsed from `PORT`, `[tcp://]HOST:PORT` or `ipc://PATH`.
///
/// Events carry prompts, so without a host it is loopback. The host `*` is every interface, and the
/// port `*` or 0 is any free one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Endpoint {
    /// A TCP address.
    Tcp(SocketAddr),
    /// A Unix socket.
    Ipc(PathBuf),
}

/// Why a text is not an [`Endpoint`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message describes its variant")]
pub enum EndpointError {
    #[error("expected PORT, tcp://HOST:PORT or ipc://PATH")]
    Form,
    #[error("the port `{0}` is not a number from 0 to 65535")]
    Port(String),
    #[error("the host `{0}` is not an IP address, `localhost` or `*`")]
    Host(String),
}

impl FromStr for Endpoint {
    type Err = EndpointError;

    fn from_str(text: &str) -> Result<Self, EndpointError> {
        let address = match text.split_once("://").unwrap_or(("tcp", text)) {
            (_, "") => return Err(EndpointError::Form),
            ("ipc", path) if !path.contains('\0') => return Ok(Self::Ipc(path.into())),
            ("tcp", address) => address,
            _ => return Err(EndpointError::Form),
        };
        let (host, port) = address.rsplit_once(':').unwrap_or(("", address));
        let host: IpAddr = match host {
            "" | "localhost" => Ipv4Addr::LOCALHOST.into(),
            "*" => Ipv4Addr::UNSPECIFIED.into(),
            _ => (host.trim_matches(['[', ']']).parse())
                .map_err(|_| EndpointError::Host(host.into()))?,
        };
        let port = match port {
            "*" => 0,
            _ => port.parse().map_err(|_| EndpointError::Port(port.into()))?,
        };
        Ok(Self::Tcp(SocketAddr::new(host, port)))
    }
}

/// In ZMQ's spelling.
impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => write!(f, "tcp://{address}"),
            Self::Ipc(path) => write!(f, "ipc://{}", path.display()),
        }
    }
}
