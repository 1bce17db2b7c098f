//! A job's folder, environment and processes.

use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use mlkiln_cache::Store;

use crate::{Attempt, Command, CommandFailed, Ending, Job, Runner, Staged, Text, Workspace, spawn};

struct Bench {
    _folder: tempfile::TempDir,
    runner: Runner,
}

impl Bench {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { runner: Runner::new(Store::open(folder.path()).unwrap()), _folder: folder }
    }

    /// Gives the job's end, and what it printed.
    fn run(&self, job: &Job<'_>, deadline: Option<Instant>) -> (Result<Workspace>, String) {
        let mut attempt = Attempt::new("test", tempfile::tempfile().unwrap(), deadline);
        let result = self.runner.run(job, &mut attempt);
        attempt.log.rewind().unwrap();
        (result, std::io::read_to_string(attempt.log).unwrap())
    }
}

fn shell(scripts: &[&str]) -> Job<'static> {
    let commands = scripts.iter().map(|&script| Command::new("sh").args(["-c", script]));
    Job { commands: commands.collect(), ..Job::default() }
}

fn ending(result: Result<Workspace>) -> Ending {
    result.unwrap_err().downcast::<CommandFailed>().unwrap().ending
}

#[test]
fn no_variable_is_inherited() {
    let mut job = Job { commands: vec![Command::new("env")], ..Job::default() };
    job.env.insert("AT".into(), Text::work() + "/$x");
    let bench = Bench::new();
    let (workspace, log) = bench.run(&job, None);
    let names: Vec<_> = log.lines().filter_map(|line| line.split('=').next()).collect();
    assert_eq!(names, ["AT", "HOME", "PATH", "PWD", "PYTHONUNBUFFERED", "TMPDIR"]);
    assert!(log.starts_with(&format!("AT={}\n", workspace.unwrap().path("$x").display())));
}

#[test]
fn every_kind_of_input_is_staged_as_a_copy_in_a_folder_that_goes_afterwards() {
    let bench = Bench::new();
    let store = bench.runner.store();
    let blob = store.put(b"stored ").unwrap();
    let generate = Arc::new(|file: &mut std::fs::File| Ok(file.write_all(b"generated")?));
    let mut job = shell(&["./run >out/o; echo spoilt >in/a"]);
    job.input("run", Staged::Script("#!/bin/sh\ncat in/*")).unwrap();
    job.input("in/a", Staged::Stored(blob.into())).unwrap();
    job.input("in/b", Staged::Bytes(b"bytes ".into())).unwrap();
    job.input("in/c", Staged::Generated(generate)).unwrap().output("out/o").unwrap();
    let workspace = bench.run(&job, None).0.unwrap();
    let output = workspace.path("out/o");
    assert_eq!(std::fs::read_to_string(&output).unwrap(), "stored bytes generated");
    assert_eq!(store.read(blob).unwrap(), b"stored ");
    drop(workspace);
    assert!(!output.exists());
}

#[test]
fn the_first_command_that_fails_ends_the_job() {
    let bench = Bench::new();
    let (result, log) = bench.run(&shell(&["echo 1", "echo 2 >&2; exit 7", "echo 3"]), None);
    assert_eq!((ending(result), log.as_str()), (Ending::Exited(7), "1\n2\n"));
    let killed = bench.run(&shell(&["kill -KILL $$"]), None).0;
    assert!(ending(killed).suggests_no_memory());
}

#[test]
fn a_missing_output_or_program_is_named() {
    let bench = Bench::new();
    let error = |job: &Job<'_>| bench.run(job, None).0.unwrap_err().to_string();
    assert!(error(shell(&["true"]).output("o").unwrap()).ends_with("did not write `o`"));
    let job = Job { commands: vec![Command::new("no-such-program")], ..Job::default() };
    assert!(error(&job).contains("`no-such-program` is not installed"));
}

#[test]
fn a_command_is_killed_at_its_deadline() {
    let (result, _) = Bench::new().run(&shell(&["sleep 1000"]), Some(Instant::now()));
    assert_eq!(ending(result), Ending::TimedOut);
}

#[test]
fn a_grandchild_dies_with_its_group() {
    for waits in [true, false] {
        let mut command = std::process::Command::new("sh");
        command.args(["-c", "sleep 1000 & echo started"]).stdout(Stdio::piped());
        let mut group = spawn(&mut command).unwrap();
        let mut pipe = BufReader::new(group.child.stdout.take().unwrap());
        pipe.read_line(&mut String::new()).unwrap();
        if waits {
            assert_eq!(group.wait(None).unwrap().0, Ending::Exited(0));
        } else {
            drop(group);
        }
        // The pipe ends only when `sleep`, which holds it too, is gone.
        assert_eq!(pipe.read(&mut [0]).unwrap(), 0);
    }
}

const SECRET: &str = "a secret's value";

fn with_secret(script: &str) -> Job<'static> {
    let mut job = shell(&[script]);
    job.secrets.insert("TOKEN".into(), SECRET.into());
    job.env.insert("PASSED".into(), "a passed value".into());
    job.passed.insert("PASSED".into());
    job.output("o").unwrap();
    job
}

#[test]
fn secret_and_passed_values_reach_the_command_but_not_the_log() {
    let job = with_secret(r#"echo "$TOKEN, $PASSED, ${#TOKEN}"; echo "$PASSED" > o"#);
    let (result, log) = Bench::new().run(&job, None);
    result.unwrap();
    assert_eq!(log, "***, ***, 16\n");
}

#[test]
fn a_job_whose_output_holds_a_secret_fails() {
    for script in [r#"echo "x${TOKEN}x" > o"#, r#"mkdir o; touch "o/$TOKEN""#] {
        let error = Bench::new().run(&with_secret(script), None).0.unwrap_err().to_string();
        assert!(error.contains("the secret TOKEN") && !error.contains(SECRET), "{error}");
    }
}
