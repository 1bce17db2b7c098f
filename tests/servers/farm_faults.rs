//! A farm whose calls fail now and then. nginx stands before buildbox-casd, and injects the faults.

use std::sync::Mutex;

use mlkiln_testkit::Project;
use mlkiln_testkit::http::{HttpServer, Response};
use mlkiln_testkit::servers::Server;

use crate::*;

const CANCELLED: u8 = 1;
const INVALID_ARGUMENT: u8 = 3;
const DEADLINE_EXCEEDED: u8 = 4;
const NOT_FOUND: u8 = 5;
const FAILED_PRECONDITION: u8 = 9;

/// Builds a task on a farm whose first calls of the Execution service end with `statuses`, where 0
/// lets a call through. Gives the build, and the names of those calls.
fn build_with(statuses: &[u8], directives: &str, command: &str) -> (Run, Vec<String>) {
    let casd = Server::casd();
    let statuses = Mutex::new(Vec::from(statuses).into_iter());
    let judge = HttpServer::start(move |_| match statuses.lock().unwrap().next() {
        None | Some(0) => Response::new(200, ""),
        Some(status) => {
            Response { headers: vec![("x-status", status.to_string())], ..Response::new(403, "") }
        }
    });
    let front = Server::nginx(
        "grpc",
        &format!(
            "location / {{ grpc_pass 127.0.0.1:{port}; }}
             location /build.bazel.remote.execution.v2.Execution/ {{
                 auth_request /judge; auth_request_set $injected $upstream_http_x_status;
                 error_page 403 = @inject; grpc_pass 127.0.0.1:{port}; {directives} }}
             location = /judge {{ proxy_pass_request_body off; proxy_set_header content-length '';
                 proxy_pass {judge}$request_uri; }}
             location @inject {{ add_header content-type application/grpc;
                 add_header grpc-status $injected; add_header grpc-message injected; return 204; }}",
            port = casd.port,
            judge = judge.url(),
        ),
    );
    let project = Project::new(&format!("[task.t]\nrun = '{command}'\noutputs = ['o']"));
    let run = front.attach(project, EXECUTOR).build(&[]);
    let calls = judge.take_requests().into_iter();
    (run, calls.map(|call| call.path.rsplit('/').next().unwrap().to_owned()).collect())
}

#[track_caller]
fn assert_ran_on_the_farm(run: &Run) {
    assert!(run.node("t")["remote"] == true && warnings(run).is_empty(), "{}", run.stderr);
}

#[test]
fn a_job_is_started_again_as_each_status_asks() {
    let statuses = [FAILED_PRECONDITION, INVALID_ARGUMENT, NOT_FOUND, CANCELLED];
    let (run, calls) = build_with(&statuses, "", "touch o");
    assert_ran_on_the_farm(&run);
    assert_eq!(calls, ["Execute"; 5]);
}

#[test]
fn a_broken_stream_is_resumed() {
    let (run, calls) = build_with(&[], "grpc_read_timeout 2s;", "sleep 3; touch o");
    assert_ran_on_the_farm(&run);
    assert_eq!(calls[..2], ["Execute", "WaitExecution"]);
}

#[test]
fn a_job_that_the_farm_will_not_finish_runs_here() {
    for (statuses, cause) in [
        (&[DEADLINE_EXCEEDED][..], "its own time limit"),
        (&[INVALID_ARGUMENT; 4], "refused a job (injected)"),
        (&[FAILED_PRECONDITION; 4], "cannot start a job (injected)"),
    ] {
        let (run, calls) = build_with(statuses, "", "touch o");
        assert_eq!(calls.len(), statuses.len());
        assert!(run.says(cause).node("t")["remote"] != true);
    }
}
