//! A small HTTP server on loopback, for tests that need a server to misbehave.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

/// A request that the server received.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// `GET`, `PUT` and so on.
    pub method: String,
    /// The path and the query.
    pub path: String,
    /// The headers, with their names in lowercase.
    pub headers: HashMap<String, String>,
    /// The body.
    pub body: Vec<u8>,
}

/// What to answer.
#[derive(Default)]
pub struct Response {
    /// The status.
    pub status: u16,
    /// Headers besides `content-length`.
    pub headers: Vec<(&'static str, String)>,
    /// The body.
    pub body: Vec<u8>,
    /// Closes the connection after this many bytes of the body.
    pub cut_at: Option<usize>,
    /// Sends the body a byte at a time, with this pause after each.
    pub trickle: Option<std::time::Duration>,
}

impl Response {
    /// A whole answer.
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, body: body.into(), ..Self::default() }
    }
}

/// Serves until dropped.
pub struct HttpServer {
    address: SocketAddr,
    requests: Arc<Mutex<Vec<Request>>>,
    stopped: Arc<AtomicBool>,
}

impl HttpServer {
    /// Answers each request with what `handle` gives.
    pub fn start(handle: impl Fn(&Request) -> Response + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("loopback has a free port");
        let address = listener.local_addr().expect("a listener has an address");
        let server = Self { address, requests: Arc::default(), stopped: Arc::default() };
        let (requests, stopped, handle) =
            (server.requests.clone(), server.stopped.clone(), Arc::new(handle));
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                if stopped.load(Ordering::SeqCst) {
                    break;
                }
                let (requests, handle) = (requests.clone(), handle.clone());
                std::thread::spawn(move || {
                    let request = read(&stream)?;
                    requests.lock().expect("no panic holds the lock").push(request.clone());
                    write(&stream, &request, &handle(&request))
                });
            }
        });
        server
    }

    /// `http://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// The requests since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().expect("no panic holds the lock"))
    }
}

impl Drop for HttpServer {
    fn drop(&mut self) {
        self.stopped.store(true, Ordering::SeqCst);
        let _ = TcpStream::connect(self.address);
    }
}

fn read(stream: &TcpStream) -> io::Result<Request> {
    let mut reader = BufReader::new(stream);
    let mut lines = reader.by_ref().lines();
    let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
    let mut words = first.split(' ').map(str::to_owned);
    let (method, path) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    let headers: HashMap<_, _> = lines
        .map_while(|line| {
            let line = line.ok()?;
            line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()))
        })
        .collect();
    let length = headers.get("content-length").and_then(|length| length.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body)?;
    Ok(Request { method, path, headers, body })
}

fn write(mut stream: &TcpStream, request: &Request, response: &Response) -> io::Result<()> {
    let Response { status, headers, body, cut_at, trickle } = response;
    let mut head = format!(
        "HTTP/1.1 {status} Test\r\nconnection: close\r\ncontent-length: {}\r\n",
        body.len()
    );
    head.extend(headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
    stream.write_all(format!("{head}\r\n").as_bytes())?;
    let length = if request.method == "HEAD" { 0 } else { cut_at.unwrap_or(usize::MAX) };
    let body = &body[..length.min(body.len())];
    let Some(pause) = trickle else { return stream.write_all(body) };
    body.chunks(1).try_for_each(|byte| stream.write_all(byte).map(|()| std::thread::sleep(*pause)))
}

/// The status with which the server on this port of loopback answers a GET.
pub fn status_of(port: u16, path: &str) -> Option<u16> {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).ok()?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\nhost: 127.0.0.1\r\n\r\n").as_bytes()).ok()?;
    BufReader::new(stream).lines().next()?.ok()?.split(' ').nth(1)?.parse().ok()
}
