//! Why a request got no answer, in words for the user.

use std::fmt::{self, Display};
use std::io;

use rustls::InvalidMessage;
use ureq::http::StatusCode;
use ureq::{Error, Proxy};

/// A request or a response's body that did not get through.
#[derive(Debug)]
pub struct Failure {
    cause: Error,
    /// `HOST:PORT` of the proxy that the request was sent to.
    pub proxy: Option<String>,
}

impl Failure {
    /// The failure of a request that was sent to `proxy`, if there is one.
    pub(crate) fn through(proxy: Option<&Proxy>, cause: Error) -> Self {
        Self { cause, proxy: proxy.map(|proxy| format!("{}:{}", proxy.host(), proxy.port())) }
    }

    /// Whether the other side kept silent for too long.
    pub fn is_timeout(&self) -> bool {
        match &self.cause {
            Error::Io(error) => error.kind() == io::ErrorKind::TimedOut,
            cause => matches!(cause, Error::Timeout(_)),
        }
    }

    /// Whether a greeting in TLS was answered in another protocol.
    fn is_not_tls(&self) -> bool {
        let Error::Io(error) = &self.cause else { return false };
        let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
        matches!(cause, Some(rustls::Error::InvalidMessage(InvalidMessage::InvalidContentType)))
    }

    /// The status with which a proxy refused a tunnel. ureq has it only at the end of a sentence.
    fn refusal(&self) -> Option<StatusCode> {
        let Error::ConnectProxyFailed(sentence) = &self.cause else { return None };
        sentence.rsplit_once('/')?.1.parse().ok()
    }
}

impl From<Error> for Failure {
    fn from(cause: Error) -> Self {
        Self::through(None, cause)
    }
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        Error::from(cause).into()
    }
}

impl Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if let (Some(proxy), Some(status)) = (&self.proxy, self.refusal()) {
            let advice = match status {
                StatusCode::PROXY_AUTHENTICATION_REQUIRED => {
                    "; check its login, as in HTTPS_PROXY=http://USER:PASSWORD@HOST:PORT"
                }
                _ => "",
            };
            return write!(out, "the proxy {proxy} answered {status}{advice}");
        }
        match &self.cause {
            _ if self.is_timeout() => write!(out, "no answer in time")?,
            _ if self.is_not_tls() => {
                write!(out, "its answer is not TLS; try http:// in place of https://")?
            }
            Error::Io(error) => write!(out, "{error}")?,
            Error::ConnectProxyFailed(sentence) => write!(out, "{sentence}")?,
            cause => write!(out, "{cause}")?,
        }
        self.proxy.iter().try_for_each(|proxy| write!(out, ", through the proxy {proxy}"))
    }
}

impl std::error::Error for Failure {}
