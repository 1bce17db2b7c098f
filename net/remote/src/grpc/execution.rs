//! Starting an action, and waiting for it.
//!
//! A compile may be silent for an hour, so silence proves nothing. The server is asked a cheap
//! question now and then instead, and given up when it does not answer that.

use std::time::{Duration, Instant};

use super::channel::{Received, check_status};
use super::{API, Grpc, decode};
use crate::health::Fault;
use crate::proto::{self, ActionResult, Digest};

/// How often a wait looks at Ctrl-C and the clocks.
const TICK: Duration = Duration::from_millis(250);

/// How long an action may wait for a worker.
const QUEUE_LIMIT: Duration = Duration::from_secs(600);

const QUEUED: i32 = 2;
const DEADLINE_EXCEEDED: i32 = 4;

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
            self.channel
                .unary("google.longrunning.Operations/CancelOperation", &proto::Named { name })
                .ok();
        }
        result
    }

    fn follow(
        &self,
        action: &Digest,
        deadline: Option<Instant>,
        name: &mut String,
    ) -> Result<Option<ActionResult>, Fault> {
        let (instance, action) = (self.instance.clone(), Some(action.clone()));
        let mut call = self.channel.start(&format!("{API}.Execution/Execute"))?;
        call.send(&proto::Execute { instance, skip_cache_lookup: true, action }, true)?;
        let (began, mut heard, mut stage) = (Instant::now(), Instant::now(), 0);
        while mlkiln_exec::check_interrupt().is_ok()
            && deadline.is_none_or(|end| Instant::now() < end)
        {
            match call.receive(TICK)? {
                Received::Message(message) => {
                    let operation: proto::Operation = decode(message)?;
                    if operation.done {
                        return outcome(operation);
                    }
                    let progress =
                        decode::<proto::Progress>(&*operation.metadata.unwrap_or_default().value)?;
                    (*name, heard, stage) = (operation.name, Instant::now(), progress.stage);
                }
                Received::End if name.is_empty() => return Err(Fault::garbled()),
                Received::End => {
                    std::thread::sleep(TICK);
                    call = self.channel.start(&format!("{API}.Execution/WaitExecution"))?;
                    call.send(&proto::Named { name: name.clone() }, true)?;
                }
                Received::NothingYet if heard.elapsed() < self.channel.timeout => {}
                Received::NothingYet if name.is_empty() => return Err(Fault::silent()),
                Received::NothingYet => {
                    self.missing(&[])?;
                    heard = Instant::now();
                }
            }
            if stage == QUEUED && began.elapsed() > QUEUE_LIMIT {
                return Err(Fault::Permanent(
                    "found no worker in ten minutes (check `platform` in [remote])".to_owned(),
                ));
            }
        }
        Ok(None)
    }
}

fn outcome(operation: proto::Operation) -> Result<Option<ActionResult>, Fault> {
    let response: proto::ExecuteResponse = decode(&*operation.response.unwrap_or_default().value)?;
    let status = operation.error.or(response.status).unwrap_or_default();
    if status.code == DEADLINE_EXCEEDED {
        return Ok(None);
    }
    check_status(status.code, &status.message)?;
    response.result.map(Some).ok_or_else(Fault::garbled)
}
