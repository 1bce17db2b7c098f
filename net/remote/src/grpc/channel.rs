//! gRPC calls over one HTTP/2 connection, behind a blocking interface.
//!
//! gRPC is a thin framing of HTTP/2. Doing that here spares the build a second HTTP client, and
//! lets every wait end when progress stops, which a deadline for a whole transfer would not.

use std::future::{Future, poll_fn};
use std::pin::pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use h2::client::{ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use mlkiln_http::unescape;
use prost::Message;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::Runtime;
use ureq::http::{HeaderMap, Request, Uri};

use crate::address::{Address, Scheme};
use crate::backend::MAX_RESULT;
use crate::health::Fault;
use crate::workers::lock;

/// A flag for compression, and the length.
const PREFIX: usize = 5;

pub struct Channel {
    address: Address,
    pub timeout: Duration,
    runtime: OnceLock<std::io::Result<Runtime>>,
    /// The connection, or that the server was silent when one was last tried.
    connection: Mutex<Connection>,
}

enum Connection {
    Closed,
    Open(SendRequest<Bytes>),
    Silent,
}

/// A call in progress. Dropping it cancels it.
pub struct Call<'a> {
    channel: &'a Channel,
    sending: SendStream<Bytes>,
    response: ResponseFuture,
    body: Option<RecvStream>,
    unread: BytesMut,
}

/// What came of waiting for a message.
pub enum Received<M> {
    Message(M),
    /// The call has ended well.
    End,
    NothingYet,
}

impl Channel {
    pub fn new(address: Address, timeout: Duration) -> Self {
        Self { address, timeout, runtime: OnceLock::new(), connection: Connection::Closed.into() }
    }

    /// One request, and one response as it came.
    pub fn unary(&self, method: &str, request: &impl Message) -> Result<Bytes, Fault> {
        let mut call = self.start(method)?;
        call.send(request, true)?;
        call.only_response()
    }

    /// Starts `method`, which is `PACKAGE.SERVICE/NAME`.
    pub fn start(&self, method: &str) -> Result<Call<'_>, Fault> {
        let scheme = if self.is_tls() { "https" } else { "http" };
        let mut request = Request::post(format!("{scheme}://{}/{method}", self.address.authority))
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            .header("user-agent", concat!("mlkiln/", env!("CARGO_PKG_VERSION")))
            .body(())
            .map_err(Fault::broken)?;
        request.headers_mut().extend(self.address.headers.iter().cloned());
        let mut sender = self.sender(request.uri())?;
        let (response, sending) = sender.send_request(request, false).map_err(Fault::broken)?;
        Ok(Call { channel: self, sending, response, body: None, unread: BytesMut::new() })
    }

    fn sender(&self, uri: &Uri) -> Result<SendRequest<Bytes>, Fault> {
        let mut connection = lock(&self.connection);
        match &*connection {
            // Threads that queued behind a silent server must not each wait for it in turn.
            Connection::Silent => return Err(Fault::silent()),
            Connection::Open(sender) => {
                if let Some(Ok(sender)) = self.wait(self.timeout, sender.clone().ready())? {
                    return Ok(sender);
                }
            }
            Connection::Closed => {}
        }
        *connection = Connection::Silent;
        let connected = self.wait(self.timeout, self.connect(uri))?.ok_or_else(Fault::silent)?;
        *connection = connected
            .as_ref()
            .map_or(Connection::Closed, |sender| Connection::Open(sender.clone()));
        connected
    }

    async fn connect(&self, uri: &Uri) -> Result<SendRequest<Bytes>, Fault> {
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let port = uri.port_u16().unwrap_or(if self.is_tls() { 443 } else { 80 });
        let stream = tokio::net::TcpStream::connect((host, port)).await.map_err(Fault::broken)?;
        stream.set_nodelay(true).map_err(Fault::broken)?;
        if !self.is_tls() {
            return handshake(stream).await;
        }
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(mlkiln_http::trusted_roots());
        let mut config = rustls::ClientConfig::builder_with_provider(mlkiln_http::crypto())
            .with_safe_default_protocol_versions()
            .map_err(Fault::broken)?
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = vec![b"h2".to_vec()];
        let name = host.to_owned().try_into().map_err(Fault::broken)?;
        let stream = tokio_rustls::TlsConnector::from(Arc::new(config)).connect(name, stream).await;
        handshake(stream.map_err(Fault::broken)?).await
    }

    /// Gives `None` if `future` has not finished within `limit`.
    fn wait<T>(
        &self,
        limit: Duration,
        future: impl Future<Output = T>,
    ) -> Result<Option<T>, Fault> {
        let runtime = self.runtime.get_or_init(|| {
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()
        });
        let future = pin!(future);
        let timed = async { tokio::time::timeout(limit, future).await.ok() };
        Ok(runtime.as_ref().map_err(Fault::broken)?.block_on(timed))
    }

    fn is_tls(&self) -> bool {
        self.address.scheme == Scheme::Grpc { tls: true }
    }
}

impl Drop for Channel {
    /// A name look-up that hangs must not hold up the exit.
    fn drop(&mut self) {
        if let Some(Ok(runtime)) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

async fn handshake(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> Result<SendRequest<Bytes>, Fault> {
    let mut builder = h2::client::Builder::new();
    builder
        .initial_window_size(4 << 20)
        .initial_connection_window_size(32 << 20)
        .max_frame_size(1 << 20);
    let (sender, connection) = builder.handshake(stream).await.map_err(Fault::broken)?;
    tokio::spawn(connection);
    Ok(sender)
}

impl Call<'_> {
    /// Sends a message. Gives `false` if the server wants no more; its response then says why.
    pub fn send(&mut self, message: &impl Message, last: bool) -> Result<bool, Fault> {
        let length = message.encoded_len();
        let mut frame = Vec::with_capacity(PREFIX + length);
        frame.push(0);
        frame.extend((length as u32).to_be_bytes());
        message.encode(&mut frame).map_err(Fault::broken)?;
        let mut frame = Bytes::from(frame);
        while !frame.is_empty() {
            self.sending.reserve_capacity(frame.len());
            if self.sending.capacity() == 0 {
                let room = poll_fn(|context| self.sending.poll_capacity(context));
                let room =
                    self.channel.wait(self.channel.timeout, room)?.ok_or_else(Fault::silent)?;
                if !matches!(room, Some(Ok(_))) {
                    return Ok(false);
                }
                continue;
            }
            let part = frame.split_to(self.sending.capacity().min(frame.len()));
            if self.sending.send_data(part, last && frame.is_empty()).is_err() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The one response of a call that has no stream of them.
    pub fn only_response(mut self) -> Result<Bytes, Fault> {
        let response = self.next()?.ok_or_else(Fault::garbled)?;
        self.next()?.map_or(Ok(response), |_| Err(Fault::garbled()))
    }

    /// The next response, which must not take long; `None` after the last.
    pub fn next(&mut self) -> Result<Option<Bytes>, Fault> {
        match self.receive(self.channel.timeout)? {
            Received::Message(message) => Ok(Some(message)),
            Received::End => Ok(None),
            Received::NothingYet => Err(Fault::silent()),
        }
    }

    /// Waits for a response, for as long as bytes keep coming within `limit`.
    pub fn receive(&mut self, limit: Duration) -> Result<Received<Bytes>, Fault> {
        let body = match &mut self.body {
            Some(body) => body,
            None => {
                let Some(response) = self.channel.wait(limit, &mut self.response)? else {
                    return Ok(Received::NothingYet);
                };
                let response = response.map_err(Fault::broken)?;
                if let Some(status) = status_in(response.headers()) {
                    return status.map(|()| Received::End);
                }
                match response.status().as_u16() {
                    200 => self.body.insert(response.into_body()),
                    429 | 500.. => {
                        return Err(Fault::Transient(format!("answered {}", response.status())));
                    }
                    _ => return Err(Fault::Permanent(format!("answered {}", response.status()))),
                }
            }
        };
        loop {
            if let Some(&[compressed, a, b, c, d]) = self.unread.first_chunk() {
                let length = u32::from_be_bytes([a, b, c, d]) as usize;
                if compressed != 0 || length as u64 > MAX_RESULT {
                    return Err(Fault::garbled());
                }
                if self.unread.len() >= PREFIX + length {
                    self.unread.advance(PREFIX);
                    return Ok(Received::Message(self.unread.split_to(length).freeze()));
                }
            }
            let Some(data) = self.channel.wait(limit, body.data())? else {
                return Ok(Received::NothingYet);
            };
            let Some(data) = data.transpose().map_err(Fault::broken)? else { break };
            body.flow_control().release_capacity(data.len()).map_err(Fault::broken)?;
            self.unread.extend_from_slice(&data);
        }
        let trailers =
            self.channel.wait(self.channel.timeout, body.trailers())?.ok_or_else(Fault::silent)?;
        let status = trailers.map_err(Fault::broken)?.as_ref().and_then(status_in);
        status.unwrap_or_else(|| Err(Fault::broken("no status"))).map(|()| Received::End)
    }
}

fn status_in(headers: &HeaderMap) -> Option<Result<(), Fault>> {
    let text = |name| headers.get(name)?.to_str().ok();
    let message = unescape(text("grpc-message").unwrap_or_default());
    Some(check_status(text("grpc-status")?.parse().unwrap_or(-1), &message))
}

/// The fault that a gRPC status stands for.
pub fn check_status(code: i32, message: &str) -> Result<(), Fault> {
    let message: String = message.chars().filter(|c| !c.is_control()).take(200).collect();
    let answered = |name| format!("answered {name} ({message})");
    Err(match code {
        0 => return Ok(()),
        5 => Fault::Missing,
        // What the server says of bad credentials may quote them.
        7 | 16 => Fault::Permanent(
            "denied access (check MLKILN_REMOTE_TOKEN, or pass --remote-read-only)".to_owned(),
        ),
        12 => Fault::Permanent("does not offer the service that is needed".to_owned()),
        8 => Fault::Transient(answered("RESOURCE_EXHAUSTED".to_owned())),
        14 => Fault::Transient(answered("UNAVAILABLE".to_owned())),
        1 | 2 | 10 | 13 => Fault::Transient(answered(format!("with gRPC status {code}"))),
        _ => Fault::Permanent(answered(format!("with gRPC status {code}"))),
    })
}
