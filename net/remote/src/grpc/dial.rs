//! Opens the TCP connection below gRPC: direct, and through `HTTPS_PROXY` when that fails.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use base64::Engine as _;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::dns::Name;
use hyper_util::client::legacy::connect::proxy::{SocksV4, SocksV5, Tunnel};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tonic::codegen::http::Uri;
use tonic::codegen::{BoxFuture, Service, StdError};
use ureq::{Proxy, ProxyProtocol};

type Stream = TokioIo<TcpStream>;

/// Connects to one server, again after each break.
#[derive(Clone)]
pub struct Dialer {
    /// How long a direct attempt may take if there is a proxy to try next. A firewall that drops
    /// packets never answers.
    patience: Duration,
    /// Whether the proxy has served before, so that the direct attempt is spared.
    needs_proxy: Arc<AtomicBool>,
    /// `HOST:PORT` of the proxy, once it has been tried.
    tried_proxy: Arc<OnceLock<String>>,
}

impl Dialer {
    /// A dialer for a call that gives up after `timeout`.
    pub fn new(timeout: Duration) -> Self {
        Self { patience: timeout / 3, needs_proxy: Arc::default(), tried_proxy: Arc::default() }
    }

    /// `HOST:PORT` of the proxy, if a direct connection has failed and the proxy was tried.
    pub fn tried_proxy(&self) -> Option<&str> {
        self.tried_proxy.get().map(String::as_str)
    }

    async fn dial(self, server: Uri) -> Result<Stream, StdError> {
        let proxy = mlkiln_http::proxy_for("https", server.host().unwrap_or_default()).transpose();
        let Some(proxy) = proxy else { return open(direct(), server).await };
        if !self.needs_proxy.load(Relaxed)
            && let Ok(Ok(stream)) =
                tokio::time::timeout(self.patience, open(direct(), server.clone())).await
        {
            return Ok(stream);
        }
        let proxy = proxy?;
        let name = self.tried_proxy.get_or_init(|| format!("{}:{}", proxy.host(), proxy.port()));
        let stream = (tunnel(&proxy, server).await)
            .map_err(|error| format!("neither directly nor through the proxy {name}: {error}"))?;
        self.needs_proxy.store(true, Relaxed);
        Ok(stream)
    }
}

impl Service<Uri> for Dialer {
    type Response = Stream;
    type Error = StdError;
    type Future = BoxFuture<Stream, StdError>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), StdError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, server: Uri) -> Self::Future {
        Box::pin(self.clone().dial(server))
    }
}

async fn tunnel(proxy: &Proxy, server: Uri) -> Result<Stream, StdError> {
    let at: Uri = format!("http://{}:{}", proxy.host(), proxy.port()).parse()?;
    let password = proxy.password().unwrap_or_default();
    match (proxy.protocol(), proxy.username()) {
        (ProxyProtocol::Http, None) => open(Tunnel::new(at, direct()), server).await,
        (ProxyProtocol::Http, Some(user)) => {
            let login = base64::prelude::BASE64_STANDARD.encode(format!("{user}:{password}"));
            open(Tunnel::new(at, direct()).with_auth(format!("Basic {login}").parse()?), server)
                .await
        }
        (ProxyProtocol::Socks5 | ProxyProtocol::Socks5h, user) => {
            let mut socks = SocksV5::new(at, direct()).local_dns(proxy.resolve_target());
            if let Some(user) = user {
                socks = socks.with_auth(user.to_owned(), password.to_owned());
            }
            open(socks, server).await
        }
        (ProxyProtocol::Socks4 | ProxyProtocol::Socks4A, _) => {
            open(SocksV4::new(at, direct()).local_dns(proxy.resolve_target()), server).await
        }
        _ => Err("gRPC needs an http:// or SOCKS proxy".into()),
    }
}

async fn open<S>(mut connector: S, server: Uri) -> Result<Stream, StdError>
where
    S: Service<Uri, Response = Stream, Error: Into<StdError>>,
{
    std::future::poll_fn(|context| connector.poll_ready(context)).await.map_err(Into::into)?;
    connector.call(server).await.map_err(Into::into)
}

fn direct() -> HttpConnector<Resolver> {
    let mut connector = HttpConnector::new_with_resolver(Resolver);
    connector.enforce_http(false);
    connector.set_nodelay(true);
    connector
}

/// Looks names up on a thread of its own. tokio's look-up panics if it can start none.
#[derive(Clone)]
struct Resolver;

impl Service<Name> for Resolver {
    type Response = std::vec::IntoIter<SocketAddr>;
    type Error = io::Error;
    type Future = BoxFuture<Self::Response, io::Error>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, name: Name) -> Self::Future {
        Box::pin(async move {
            let (sender, answer) = tokio::sync::oneshot::channel();
            let look_up = move || drop(sender.send((name.as_str(), 0).to_socket_addrs()));
            std::thread::Builder::new().spawn(look_up)?;
            answer.await.map_err(io::Error::other)?
        })
    }
}
