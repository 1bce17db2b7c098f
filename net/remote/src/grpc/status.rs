//! What a gRPC server's answer means for the build.

use std::error::Error;

use prost::Message;
use tonic::{Code, Status};

use crate::health::Fault;

/// The fault that a failed call stands for.
pub fn fault_of(status: Status) -> Fault {
    // Only a status that was made on this side, from a broken connection, has a source.
    if let Some(cause) = std::iter::successors(status.source(), |&cause| cause.source()).last() {
        return Fault::broken(cause);
    }
    let answered = format!("answered {:?} ({})", status.code(), message_of(&status));
    match status.code() {
        Code::NotFound => Fault::Missing,
        // What the server says of bad credentials may quote them.
        Code::PermissionDenied | Code::Unauthenticated => Fault::Permanent(
            "denied access (check MLKILN_REMOTE_TOKEN, or pass --remote-read-only)".to_owned(),
        ),
        Code::Unimplemented => {
            Fault::Permanent("does not offer the service that is needed".to_owned())
        }
        Code::ResourceExhausted
        | Code::Unavailable
        | Code::Cancelled
        | Code::Unknown
        | Code::Aborted
        | Code::Internal => Fault::Transient(answered),
        _ => Fault::Permanent(answered),
    }
}

/// The server's own words, fit for a line of ours.
pub fn message_of(status: &Status) -> String {
    status.message().chars().filter(|c| !c.is_control()).take(200).collect()
}

/// The status for an answer that is HTTP's and not gRPC's, as a proxy gives.
pub fn from_http(status: ureq::http::StatusCode) -> Status {
    let code = match status.as_u16() {
        401 | 403 => Code::PermissionDenied,
        code if mlkiln_http::is_transient(code) => Code::Unavailable,
        // A code that is neither retried nor given a meaning for actions.
        _ => Code::OutOfRange,
    };
    Status::new(code, format!("HTTP {status}"))
}

/// Reads a message that came inside another, or as a blob.
pub fn decode<M: Message + Default>(bytes: &[u8]) -> Result<M, Fault> {
    M::decode(bytes).map_err(|_| Fault::garbled())
}
