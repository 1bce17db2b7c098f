//! One HTTP/2 connection, and blocking waits for the calls on it.
//!
//! A wait ends when its call stops making progress. tonic's own timeout is a deadline for the whole
//! call, which would cut off a large transfer on a slow line.

use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tonic::body::Body;
use tonic::codegen::http::{HeaderMap, Request, Response};
use tonic::codegen::{BoxFuture, Service, StdError};
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};

use super::dial::Dialer;
use super::status;
use crate::address::{Address, Scheme};
use crate::health::{Fault, MIN_BYTES_PER_SECOND};

/// The way to one server. It connects at the first call, and again after a break.
pub struct Connection {
    address: Address,
    pub timeout: Duration,
    dialer: Dialer,
    started: OnceLock<Result<Started, String>>,
}

/// A channel, and the runtime that moves its bytes on a thread of its own.
struct Started {
    runtime: Handle,
    channel: Channel,
    /// Dropping it ends the thread, which nobody waits for.
    _stop: oneshot::Sender<()>,
}

/// What has passed in one call.
struct Progress {
    began: Instant,
    /// When bytes last moved.
    latest: Instant,
    bytes: u64,
}

/// One call to the server, and the clock that tells whether it still makes progress.
pub struct Call<'a> {
    runtime: &'a Handle,
    dialer: &'a Dialer,
    timeout: Duration,
    transport: Transport,
}

/// What a generated client talks through. It adds the credentials, and notes when bytes move.
#[derive(Clone)]
pub struct Transport {
    channel: Channel,
    credentials: HeaderMap,
    progress: Arc<Mutex<Progress>>,
}

impl Connection {
    pub fn new(address: Address, timeout: Duration) -> Self {
        Self { address, timeout, dialer: Dialer::new(timeout), started: OnceLock::new() }
    }

    pub fn call(&self) -> Result<Call<'_>, Fault> {
        let started =
            self.started.get_or_init(|| self.start().map_err(|error| format!("{error:#}")));
        let Started { runtime, channel, .. } = started.as_ref().map_err(Fault::local)?;
        let began = Instant::now();
        let transport = Transport {
            channel: channel.clone(),
            credentials: self.address.headers.iter().cloned().collect(),
            progress: Arc::new(Progress { began, latest: began, bytes: 0 }.into()),
        };
        Ok(Call { runtime, dialer: &self.dialer, timeout: self.timeout, transport })
    }

    fn start(&self) -> anyhow::Result<Started> {
        let uses_tls = self.address.scheme == Scheme::Grpc { tls: true };
        let scheme = if uses_tls { "https" } else { "http" };
        let mut endpoint = Endpoint::from_shared(format!("{scheme}://{}", self.address.authority))?
            .user_agent(concat!("mlkiln/", env!("CARGO_PKG_VERSION")))?
            .initial_stream_window_size(4 << 20)
            .initial_connection_window_size(32 << 20)
            .max_frame_size(1 << 20);
        if uses_tls {
            let mut roots = rustls::RootCertStore::empty();
            roots.add_parsable_certificates(mlkiln_http::trusted_roots());
            let host = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']);
            let tls = ClientTlsConfig::new().domain_name(host).trust_anchors(roots.roots);
            endpoint = endpoint.tls_config(tls)?;
        }
        // A runtime that starts its own threads panics if the system refuses one.
        let driven = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let runtime = driven.handle().clone();
        let dialer = self.dialer.clone();
        let channel = driven.block_on(async { endpoint.connect_with_connector_lazy(dialer) });
        let (stop, stopped) = oneshot::channel();
        std::thread::Builder::new().spawn(move || driven.block_on(stopped))?;
        Ok(Started { runtime, channel, _stop: stop })
    }
}

impl Call<'_> {
    pub fn transport(&self) -> Transport {
        self.transport.clone()
    }

    /// Waits for a step of the call, and takes a status other than `OK` as a fault.
    pub fn wait<T>(&self, step: impl Future<Output = tonic::Result<T>>) -> Result<T, Fault> {
        self.wait_for(step)?.map_err(status::fault_of)
    }

    /// Waits for a step of the call, for as long as its bytes keep moving and do not only trickle.
    pub fn wait_for<T>(&self, step: impl Future<Output = T>) -> Result<T, Fault> {
        let mut step = std::pin::pin!(step);
        let mut left = self.timeout;
        let silent = || Fault::silent_through(self.dialer.tried_proxy());
        loop {
            let outcome = self.wait_at_most(left, &mut step);
            let Progress { began, latest, bytes } = *self.transport.progress.lock();
            let earned = Duration::from_secs(bytes / MIN_BYTES_PER_SECOND);
            if latest.duration_since(began) > self.timeout + earned {
                return Err(silent());
            }
            match outcome {
                Some(outcome) => return Ok(outcome),
                None => left = self.timeout.checked_sub(latest.elapsed()).ok_or_else(silent)?,
            }
        }
    }

    /// Gives `None` if `step` has not finished within `limit`.
    pub fn wait_at_most<T>(&self, limit: Duration, step: impl Future<Output = T>) -> Option<T> {
        self.runtime.block_on(async { tokio::time::timeout(limit, step).await.ok() })
    }
}

impl Service<Request<Body>> for Transport {
    type Response = Response<Body>;
    type Error = StdError;
    type Future = BoxFuture<Self::Response, StdError>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), StdError>> {
        self.channel.poll_ready(context).map_err(StdError::from)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        request.headers_mut().extend(self.credentials.clone());
        let progress = self.progress.clone();
        let response = self.channel.call(request.map(|body| watched(body, progress.clone())));
        Box::pin(async move {
            let response = response.await?;
            // tonic would read a proxy's error page as a message, and report that it is garbled.
            if !response.status().is_success() && !response.headers().contains_key("grpc-status") {
                return Err(status::from_http(response.status()).into());
            }
            Ok(response.map(|body| watched(body, progress)))
        })
    }
}

/// `body`, noting in `progress` each part of it that passes.
fn watched(body: Body, progress: Arc<Mutex<Progress>>) -> Body {
    Body::new(body.map_frame(move |frame| {
        let mut progress = progress.lock();
        progress.latest = Instant::now();
        progress.bytes += frame.data_ref().map_or(0, |data| data.len() as u64);
        frame
    }))
}
