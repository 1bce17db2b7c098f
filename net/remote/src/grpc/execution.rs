//! Starting an action, and waiting for it.
//!
//! A compile may be silent for an hour, so silence proves nothing. The server is asked a cheap
//! question now and then instead, and given up when it does not answer that.

use std::time::{Duration, Instant};

use tonic::{Code, Status};

use super::status::{decode, fault_of};
use super::storage::{Grpc, MAX_MESSAGE};
use crate::health::Fault;
use crate::proto::api::execution_client::ExecutionClient;
use crate::proto::api::execution_stage::Value as Stage;
use crate::proto::google::longrunning::operations_client::OperationsClient;
use crate::proto::google::longrunning::{CancelOperationRequest, operation};
use crate::proto::{ActionResult, Digest, api};

/// How often a wait looks at Ctrl-C and the clocks.
const TICK: Duration = Duration::from_millis(250);

/// How long an action may wait for a worker.
const QUEUE_LIMIT: Duration = Duration::from_secs(600);

impl Grpc {
    /// Runs `action`. Gives `None` if it was not done by `deadline`.
    pub fn execute(
        &self,
        action: &Digest,
        deadline: Option<Instant>,
    ) -> Result<Option<ActionResult>, Fault> {
        let mut name = String::new();
        let result = self.follow(action, deadline, &mut name);
        let abandoned = matches!(result, Ok(None)) || mlkiln_exec::check_interrupt().is_err();
        if abandoned && !name.is_empty() {
            // Not every server can cancel.
            let call = self.connection.call()?;
            let mut client = OperationsClient::new(call.transport());
            call.wait(client.cancel_operation(CancelOperationRequest { name })).ok();
        }
        result
    }

    /// Starts `action` and waits for it. `name` gets the server's name for the operation.
    fn follow(
        &self,
        action: &Digest,
        deadline: Option<Instant>,
        name: &mut String,
    ) -> Result<Option<ActionResult>, Fault> {
        let request = api::ExecuteRequest {
            instance_name: self.instance.clone(),
            skip_cache_lookup: true,
            action_digest: Some(action.to_api()),
            ..Default::default()
        };
        let call = self.connection.call()?;
        let mut client =
            ExecutionClient::new(call.transport()).max_decoding_message_size(MAX_MESSAGE);
        let mut updates = call.wait(client.execute(request))?.into_inner();
        let began = Instant::now();
        let mut heard = began;
        let mut stage = Stage::Unknown;
        while mlkiln_exec::check_interrupt().is_ok()
            && deadline.is_none_or(|end| Instant::now() < end)
        {
            match call.wait_at_most(TICK, updates.message())? {
                Some(Some(update)) if update.done => {
                    return outcome(update.result.ok_or_else(Fault::garbled)?);
                }
                Some(Some(update)) => {
                    let metadata = update.metadata.unwrap_or_default().value;
                    stage = decode::<api::ExecuteOperationMetadata>(&metadata)?.stage();
                    *name = update.name;
                    heard = Instant::now();
                }
                // The stream has ended, but the action has not.
                Some(None) if name.is_empty() => return Err(Fault::garbled()),
                Some(None) => {
                    std::thread::sleep(TICK);
                    let request = api::WaitExecutionRequest { name: name.clone() };
                    updates = call.wait(client.wait_execution(request))?.into_inner();
                }
                // There is no news.
                None if heard.elapsed() < self.connection.timeout => {}
                None if name.is_empty() => return Err(Fault::silent()),
                None => {
                    self.missing(&[])?;
                    heard = Instant::now();
                }
            }
            if stage == Stage::Queued && began.elapsed() > QUEUE_LIMIT {
                return Err(Fault::Permanent(
                    "found no worker in ten minutes (check `platform` in [remote])".to_owned(),
                ));
            }
        }
        Ok(None)
    }
}

/// The result of a finished operation, or `None` if the action ran out of time.
fn outcome(result: operation::Result) -> Result<Option<ActionResult>, Fault> {
    let (status, result) = match result {
        operation::Result::Error(status) => (status, None),
        operation::Result::Response(response) => {
            let response: api::ExecuteResponse = decode(&response.value)?;
            (response.status.unwrap_or_default(), response.result)
        }
    };
    match Code::from(status.code) {
        Code::Ok => result.map(Some).ok_or_else(Fault::garbled),
        Code::DeadlineExceeded => Ok(None),
        code => Err(fault_of(Status::new(code, status.message))),
    }
}
