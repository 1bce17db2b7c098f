//! Starting an action, and waiting for it.
//!
//! A compile may be silent for an hour, so silence proves nothing. The server is asked a cheap
//! question now and then instead, and given up when it does not answer that. A stream that ends or
//! breaks is resumed with `WaitExecution`, since the action goes on without it.

use std::time::{Duration, Instant};

use mlkiln_http::Backoff;
use tonic::{Code, Status, Streaming};

use super::status::{decode, fault_of, message_of};
use super::storage::{Grpc, MAX_MESSAGE};
use crate::health::Fault;
use crate::proto::api::execution_client::ExecutionClient;
use crate::proto::api::execution_stage::Value as Stage;
use crate::proto::google::longrunning::operations_client::OperationsClient;
use crate::proto::google::longrunning::{CancelOperationRequest, Operation, operation};
use crate::proto::{ActionResult, Digest, api};

/// How often a wait looks at Ctrl-C and the clocks.
const TICK: Duration = Duration::from_millis(250);

/// How long an action may wait for a worker.
const QUEUE_LIMIT: Duration = Duration::from_secs(600);

/// How an action ended, as far as the server is not at fault. The texts are the server's.
pub enum Ended {
    /// The action's command ran, with whatever exit status.
    Ran(Box<ActionResult>),
    /// The action's timeout or the caller's deadline has passed, or the user has interrupted the build.
    OutOfTime,
    /// An input may have left the server's store: `FAILED_PRECONDITION`.
    Unprepared(String),
    /// The action is not acceptable, as with a timeout above the server's limit: `INVALID_ARGUMENT`.
    Refused(String),
    /// The server no longer knows the operation, as after a restart: `NOT_FOUND`.
    Lost,
}

/// What is known of an operation that is being followed.
struct Followed {
    /// The server's name for it. Empty until the first update.
    name: String,
    began: Instant,
    deadline: Option<Instant>,
    /// The pauses left for resuming a broken stream. Each update restores them.
    pauses: Backoff,
}

/// Why there is no more to read from a stream.
enum StreamEnd {
    Done(Ended),
    Closed,
    Failed(Status),
}

impl Followed {
    fn is_abandoned(&self) -> bool {
        mlkiln_exec::check_interrupt().is_err()
            || self.deadline.is_some_and(|end| Instant::now() >= end)
    }
}

impl Grpc {
    /// Runs `action`, for no longer than until `deadline`.
    pub fn execute(&self, action: &Digest, deadline: Option<Instant>) -> Result<Ended, Fault> {
        let mut operation = Followed {
            name: String::new(),
            began: Instant::now(),
            deadline,
            pauses: Backoff::default(),
        };
        let ended = self.follow(action, &mut operation);
        if operation.is_abandoned() && !operation.name.is_empty() {
            // Not every server can cancel.
            let call = self.connection.call()?;
            let mut client = OperationsClient::new(call.transport());
            let request = CancelOperationRequest { name: operation.name };
            call.wait(client.cancel_operation(request)).ok();
        }
        ended
    }

    fn follow(&self, action: &Digest, operation: &mut Followed) -> Result<Ended, Fault> {
        while !operation.is_abandoned() {
            let end = self.open_and_read(action, operation)?;
            let is_named = !operation.name.is_empty();
            let pause = match end {
                StreamEnd::Done(ended) => return Ok(ended),
                StreamEnd::Closed if is_named => TICK,
                StreamEnd::Closed => return Err(Fault::garbled()),
                // The time limit of a stream, as a load balancer sets, is not the action's.
                StreamEnd::Failed(status)
                    if is_named && status.code() == Code::DeadlineExceeded =>
                {
                    TICK
                }
                StreamEnd::Failed(status) => match ending(status) {
                    Err(broken @ Fault::Transient(_)) if is_named => {
                        operation.pauses.next().ok_or(broken)?
                    }
                    ended => return ended,
                },
            };
            std::thread::sleep(pause);
        }
        Ok(Ended::OutOfTime)
    }

    /// Starts the action, or if it has a name asks about it again, and reads the updates.
    fn open_and_read(&self, action: &Digest, operation: &mut Followed) -> Result<StreamEnd, Fault> {
        let call = self.connection.call()?;
        let mut client =
            ExecutionClient::new(call.transport()).max_decoding_message_size(MAX_MESSAGE);
        let opened = if operation.name.is_empty() {
            call.wait_for(client.execute(api::ExecuteRequest {
                instance_name: self.instance.clone(),
                skip_cache_lookup: true,
                action_digest: Some(action.to_api()),
                ..Default::default()
            }))?
        } else {
            let name = operation.name.clone();
            call.wait_for(client.wait_execution(api::WaitExecutionRequest { name }))?
        };
        match opened {
            Ok(updates) => self.read_updates(updates.into_inner(), operation),
            Err(status) => Ok(StreamEnd::Failed(status)),
        }
    }

    fn read_updates(
        &self,
        mut updates: Streaming<Operation>,
        operation: &mut Followed,
    ) -> Result<StreamEnd, Fault> {
        let call = self.connection.call()?;
        let mut heard = Instant::now();
        let mut stage = Stage::Unknown;
        while !operation.is_abandoned() {
            match call.wait_at_most(TICK, updates.message()) {
                Some(Ok(Some(update))) if update.done => {
                    return outcome(update.result.ok_or_else(Fault::garbled)?).map(StreamEnd::Done);
                }
                Some(Ok(Some(update))) => {
                    let metadata = update.metadata.unwrap_or_default().value;
                    stage = decode::<api::ExecuteOperationMetadata>(&metadata)?.stage();
                    operation.name = update.name;
                    operation.pauses = Backoff::default();
                    heard = Instant::now();
                }
                Some(Ok(None)) => return Ok(StreamEnd::Closed),
                Some(Err(status)) => return Ok(StreamEnd::Failed(status)),
                // There is no news.
                None if heard.elapsed() < self.connection.timeout => {}
                None if operation.name.is_empty() => return Err(Fault::silent()),
                None => {
                    // If the connection has broken, the stream says so next.
                    if let Err(silent @ Fault::Permanent(_)) = self.missing(&[]) {
                        return Err(silent);
                    }
                    heard = Instant::now();
                }
            }
            if stage == Stage::Queued && operation.began.elapsed() > QUEUE_LIMIT {
                return Err(Fault::Permanent(
                    "found no worker in ten minutes (check `platform` in [remote])".to_owned(),
                ));
            }
        }
        Ok(StreamEnd::Done(Ended::OutOfTime))
    }
}

/// How a finished operation has ended.
fn outcome(result: operation::Result) -> Result<Ended, Fault> {
    let (status, result) = match result {
        operation::Result::Error(status) => (status, None),
        operation::Result::Response(response) => {
            let response: api::ExecuteResponse = decode(&response.value)?;
            (response.status.unwrap_or_default(), response.result)
        }
    };
    match Code::from(status.code) {
        Code::Ok => Ok(Ended::Ran(result.ok_or_else(Fault::garbled)?.into())),
        code => ending(Status::new(code, status.message)),
    }
}

/// What a status other than `OK` says of an action, by the API's list of errors for `Execute`.
fn ending(status: Status) -> Result<Ended, Fault> {
    match status.code() {
        Code::DeadlineExceeded => Ok(Ended::OutOfTime),
        Code::FailedPrecondition => Ok(Ended::Unprepared(message_of(&status))),
        Code::InvalidArgument => Ok(Ended::Refused(message_of(&status))),
        Code::NotFound => Ok(Ended::Lost),
        _ => Err(fault_of(status)),
    }
}
