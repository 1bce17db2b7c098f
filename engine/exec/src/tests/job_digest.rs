//! What is and is not in a job's digest.

use std::path::PathBuf;
use std::sync::Arc;

use mlkiln_cache::{Digest, TreePath};

use crate::{Command, Job, Staged, Text, Tool};

type Change = (&'static str, fn(&mut Job<'static>));

fn path(text: &str) -> TreePath {
    TreePath::new(text).unwrap()
}

fn tool(name: &str, content: &str) -> Tool {
    Tool::new(name, Digest::of(content), Arc::new(PathBuf::from(content)))
}

fn digest_after(change: fn(&mut Job<'static>)) -> Digest {
    // Every field is named, so that a new one cannot be added without a row below.
    let mut job = Job {
        secrets: Default::default(),
        passed: Default::default(),
        commands: vec![Command::new("a").arg("b"), Command::new("c")],
        env: [("A".to_owned(), "1".into())].into(),
        default_env: &[],
        path: vec!["x".into(), "y".into()],
        tools: vec![tool("kit", "1")],
        programs: vec![tool("cc", "1"), tool("ld", "1")],
        inputs: [(path("run"), Staged::Script("true"))].into(),
        outputs: vec![path("o"), path("p")],
        optional_outputs: vec![path("q")],
        shell_safe: false,
        uses_tmp: false,
        local_only: false,
    };
    change(&mut job);
    job.digest()
}

#[test]
fn what_a_job_does_is_in_its_digest() {
    let changes: [Change; 14] = [
        ("a default variable", |job| job.default_env = &[("C", "1")]),
        ("an argument", |job| job.commands[0].arguments[1] = "x".into()),
        ("where arguments end", |job| job.commands[0] = Command::new("ab")),
        ("the order of commands", |job| job.commands.reverse()),
        ("a command's folder", |job| job.commands[0].folder = Some(path("d"))),
        ("a variable's value", |job| _ = job.env.insert("A".into(), Text::work())),
        ("another variable", |job| _ = job.env.insert("B".into(), "".into())),
        ("the order of PATH", |job| job.path.reverse()),
        ("a program's name", |job| job.programs[0] = tool("gcc", "1")),
        ("a script's text", |job| _ = job.inputs.insert(path("run"), Staged::Script("false"))),
        ("a script's path", |job| job.inputs = [(path("go"), Staged::Script("true"))].into()),
        ("an output", |job| job.outputs[0] = path("n")),
        ("an optional output", |job| job.optional_outputs.clear()),
        ("whether an output is optional", |job| job.outputs.append(&mut job.optional_outputs)),
    ];
    for (what, change) in changes {
        assert_ne!(digest_after(change), digest_after(|_| {}), "{what}");
    }
}

#[test]
fn what_the_node_declares_and_where_the_job_runs_are_not() {
    let changes: [Change; 10] = [
        ("a tool's content", |job| job.tools[0] = tool("kit", "2")),
        ("a program's content", |job| job.programs[0] = tool("cc", "2")),
        ("the order of programs", |job| job.programs.reverse()),
        ("an input file", |job| _ = job.inputs.insert(path("in"), Staged::Bytes(vec![1]))),
        ("the order of outputs", |job| job.outputs.reverse()),
        ("shell_safe", |job| job.shell_safe = true),
        ("uses_tmp", |job| job.uses_tmp = true),
        ("local_only", |job| job.local_only = true),
        ("a secret", |job| _ = job.secrets.insert("S".into(), "1".into())),
        ("whether a variable was passed", |job| _ = job.passed.insert("A".into())),
    ];
    for (what, change) in changes {
        assert_eq!(digest_after(change), digest_after(|_| {}), "{what}");
    }
}
