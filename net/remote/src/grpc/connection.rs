//! One HTTP/2 connection, and blocking waits for the calls on it.
//!
//! A wait ends when its call stops making progress. tonic's own timeout is a deadline for the whole
//! call, which would cut off a large transfer on a slow line.

use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use http_body_util::BodyExt;
use tokio::runtime::Runtime;
use tonic::body::Body;
use tonic::codegen::http::{HeaderMap, Request, Response};
use tonic::codegen::{BoxFuture, Service, StdError};
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};

use super::status;
use crate::address::{Address, Scheme};
use crate::health::Fault;
use crate::workers::lock;

/// The way to one server. It connects at the first call, and again after a break.
pub struct Connection {
    address: Address,
    pub timeout: Duration,
    started: OnceLock<Result<(Runtime, Channel), String>>,
}

/// One call to the server, and the clock that tells whether it still makes progress.
pub struct Call<'a> {
    runtime: &'a Runtime,
    timeout: Duration,
    transport: Transport,
}

/// What a generated client talks through. It adds the credentials, and notes when bytes move.
#[derive(Clone)]
pub struct Transport {
    channel: Channel,
    credentials: HeaderMap,
    last_progress: Arc<Mutex<Instant>>,
}

impl Connection {
    pub fn new(address: Address, timeout: Duration) -> Self {
        Self { address, timeout, started: OnceLock::new() }
    }

    pub fn call(&self) -> Result<Call<'_>, Fault> {
        let started =
            self.started.get_or_init(|| self.start().map_err(|error| format!("{error:#}")));
        let (runtime, channel) = started.as_ref().map_err(Fault::local)?;
        let transport = Transport {
            channel: channel.clone(),
            credentials: self.address.headers.iter().cloned().collect(),
            last_progress: Arc::new(Instant::now().into()),
        };
        Ok(Call { runtime, timeout: self.timeout, transport })
    }

    fn start(&self) -> anyhow::Result<(Runtime, Channel)> {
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
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let channel = runtime.block_on(async { endpoint.connect_lazy() });
        Ok((runtime, channel))
    }
}

impl Drop for Connection {
    /// A name look-up that hangs must not hold up the exit.
    fn drop(&mut self) {
        if let Some(Ok((runtime, _))) = self.started.take() {
            runtime.shutdown_background();
        }
    }
}

impl Call<'_> {
    pub fn transport(&self) -> Transport {
        self.transport.clone()
    }

    /// Waits for a step of the call, for as long as its bytes keep moving.
    pub fn wait<T>(&self, step: impl Future<Output = tonic::Result<T>>) -> Result<T, Fault> {
        let mut step = std::pin::pin!(step);
        let mut left = self.timeout;
        loop {
            if let Some(outcome) = self.wait_at_most(left, &mut step)? {
                return Ok(outcome);
            }
            let silence = lock(&self.transport.last_progress).elapsed();
            left = self.timeout.checked_sub(silence).ok_or_else(Fault::silent)?;
        }
    }

    /// Gives `None` if `step` has not finished within `limit`.
    pub fn wait_at_most<T>(
        &self,
        limit: Duration,
        step: impl Future<Output = tonic::Result<T>>,
    ) -> Result<Option<T>, Fault> {
        let outcome = self.runtime.block_on(async { tokio::time::timeout(limit, step).await.ok() });
        outcome.transpose().map_err(status::fault_of)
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
        let clock = self.last_progress.clone();
        let response = self.channel.call(request.map(|body| watched(body, clock.clone())));
        Box::pin(async move {
            let response = response.await?;
            // tonic would read a proxy's error page as a message, and report that it is garbled.
            if !response.status().is_success() && !response.headers().contains_key("grpc-status") {
                return Err(status::from_http(response.status()).into());
            }
            Ok(response.map(|body| watched(body, clock)))
        })
    }
}

/// `body`, setting `clock` to the present whenever a part of it passes.
fn watched(body: Body, clock: Arc<Mutex<Instant>>) -> Body {
    Body::new(body.map_frame(move |frame| {
        *lock(&clock) = Instant::now();
        frame
    }))
}
