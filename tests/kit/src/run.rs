//! One run of the binary, and claims about it.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

/// `command` with its folder and variables, started by `wrapper`: a program and its first arguments.
pub fn through(wrapper: &[&str], command: &Command) -> Command {
    let mut wrapped = Command::new(wrapper[0]);
    wrapped.args(&wrapper[1..]).arg(command.get_program()).args(command.get_args());
    if let Some(folder) = command.get_current_dir() {
        wrapped.current_dir(folder);
    }
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => wrapped.env(name, value),
            None => wrapped.env_remove(name),
        };
    }
    wrapped
}

/// A run that has not ended. Dropping it kills it.
pub struct Running {
    child: Option<Child>,
    report: Option<PathBuf>,
}

impl Running {
    /// Starts `command`, which may write `report`.
    pub fn start(mut command: Command, report: Option<PathBuf>) -> Self {
        let child =
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        Self { child: Some(child.expect("the command starts")), report }
    }

    /// Sends it a signal, named as `kill -s` names it.
    pub fn signal(&self, name: &str) {
        let id = self.child.as_ref().expect("it has not been waited for").id().to_string();
        let sent = Command::new("/bin/sh").args(["-c", "kill -s $0 $1", name, &id]).status();
        assert!(sent.is_ok_and(|status| status.success()), "cannot send {name}");
    }

    /// Waits for its end.
    pub fn finish(mut self) -> Run {
        let output = self
            .child
            .take()
            .expect("it ends once")
            .wait_with_output()
            .expect("it can be waited for");
        let report = self.report.as_ref().and_then(|path| std::fs::read(path).ok());
        Run {
            status: output
                .status
                .code()
                .unwrap_or_else(|| -output.status.signal().unwrap_or_default()),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
            report: report.map_or(Value::Null, |bytes| {
                serde_json::from_slice(&bytes).expect("a report is JSON")
            }),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

/// A run that has ended.
#[derive(Debug)]
pub struct Run {
    /// The exit status, or minus the signal.
    pub status: i32,
    /// What it answered.
    pub stdout: String,
    /// What it told the person.
    pub stderr: String,
    /// The run's report, or null.
    pub report: Value,
}

impl Run {
    /// Asserts success.
    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    /// Asserts the exit status.
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "it printed:\n{}{}", self.stdout, self.stderr);
        self
    }

    /// Asserts that either stream holds `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        let found = self.stderr.contains(text) || self.stdout.contains(text);
        assert!(found, "{text:?} is not in:\n{}{}", self.stdout, self.stderr);
        self
    }

    /// Asserts that exactly these nodes ran.
    #[track_caller]
    pub fn ran_only(self, ids: &[&str]) -> Self {
        let mut expected = ids.to_vec();
        expected.sort_unstable();
        assert_eq!(self.ran(), expected, "it printed:\n{}", self.stderr);
        self
    }

    /// The sorted ids of the nodes that ran.
    pub fn ran(&self) -> Vec<&str> {
        self.with_status("ran")
    }

    /// The sorted ids of the nodes with this status.
    pub fn with_status(&self, status: &str) -> Vec<&str> {
        let nodes = self.nodes().iter().filter(|node| node["status"] == status);
        let mut ids: Vec<_> = nodes.filter_map(|node| node["id"].as_str()).collect();
        ids.sort_unstable();
        ids
    }

    /// The report's nodes.
    #[track_caller]
    pub fn nodes(&self) -> &[Value] {
        self.report["nodes"]
            .as_array()
            .unwrap_or_else(|| panic!("there is no report:\n{}", self.stderr))
    }

    /// The report's entry for one node.
    #[track_caller]
    pub fn node(&self, id: &str) -> &Value {
        self.nodes()
            .iter()
            .find(|node| node["id"] == id)
            .unwrap_or_else(|| panic!("the report has no {id}"))
    }

    /// Standard output as JSON.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{error}:\n{}", self.stdout))
    }
}
