//! How a node hands samples to a Python script that uses the package `kiln_samples`, and reads its
//! answer.

use anyhow::{Result, bail};
use mlkiln_cache::Digest;
use mlkiln_exec::{Job, Staged, Workspace};
use mlkiln_graph::{Finished, Node};
use mlkiln_import::REFERENCE_PACKAGE;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::samples::Sample;

const SETTINGS: &str = "settings.json";
const RESULT: &str = "result.json";

/// How many unusable samples a message names.
const NAMED: usize = 10;

const PACKAGE: [(&str, &str); 5] = [
    ("kiln_samples/__init__.py", include_str!("python/kiln_samples/__init__.py")),
    ("kiln_samples/arrays.py", include_str!("python/kiln_samples/arrays.py")),
    ("kiln_samples/job.py", include_str!("python/kiln_samples/job.py")),
    ("kiln_samples/original.py", include_str!("python/kiln_samples/original.py")),
    ("kiln_samples/scores.py", include_str!("python/kiln_samples/scores.py")),
];

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Answer<T> {
    Done(T),
    Problem(String),
    /// The places of samples, each with what is wrong.
    Unusable(Vec<(usize, String)>),
}

/// Gives `job` the package and all that it imports, and expects the script's answer of it.
pub fn prepare(job: &mut Job<'_>) -> Result<()> {
    for (path, text) in PACKAGE.iter().chain(REFERENCE_PACKAGE) {
        job.input(path, Staged::Script(text))?;
    }
    job.output(RESULT).map(drop)
}

/// Keys `node` on each entry of `settings`, and on `samples`.
pub fn declare(mut node: Node, settings: &Value, samples: &[Sample]) -> Node {
    for (name, value) in settings.as_object().into_iter().flatten() {
        node = node.setting(name.clone(), value);
    }
    for Sample { name, files } in samples {
        for (place, (_, file)) in files.iter().enumerate() {
            let part = if place == 0 { String::new() } else { format!(", file {}", place + 1) };
            let label = format!("sample {name}{part}");
            node = match file {
                mlkiln_graph::Input::Source(source) => node.source(label, source),
                output => node.input(label, output),
            };
        }
    }
    let names: Vec<_> = samples.iter().map(|sample| &sample.name).collect();
    node.digest("the list of samples", Digest::of_value("samples", &names))
}

/// Puts `samples` into the folder `samples` of `job`, in order and under names that any script can
/// take. The script gets `settings`, with their paths as the entry `samples`.
pub fn stage(
    done: &Finished,
    job: &mut Job<'_>,
    settings: &Value,
    samples: &[Sample],
) -> Result<()> {
    let mut all_paths = Vec::new();
    for (number, sample) in samples.iter().enumerate() {
        let mut paths = Vec::new();
        for (place, (extension, file)) in sample.files.iter().enumerate() {
            let path = format!("samples/{number:08}-{place}.{extension}");
            job.input(&path, done.stage(file)?)?;
            paths.push(path);
        }
        all_paths.push(paths);
    }
    let mut settings = settings.clone();
    settings["samples"] = all_paths.into();
    job.input(SETTINGS, Staged::Bytes(serde_json::to_vec(&settings)?)).map(drop)
}

/// What the script has found. Fails with its problem, or names the `samples` that it cannot use.
pub fn answer<T: DeserializeOwned>(workspace: &Workspace, samples: &[Sample]) -> Result<T> {
    match serde_json::from_slice(&fs_err::read(workspace.path(RESULT))?)? {
        Answer::Done(found) => Ok(found),
        Answer::Problem(problem) => bail!(problem),
        Answer::Unusable(faults) => {
            let line = |(place, fault): &(usize, String)| {
                let name = samples.get(*place).map_or("seeded.png", |sample| &sample.name);
                format!("the sample `{name}` {fault}\n")
            };
            let lines: String = faults.iter().take(NAMED).map(line).collect();
            match faults.len() {
                1 => bail!("{lines}replace or remove it"),
                count => bail!("{lines}replace or remove these {count} samples"),
            }
        }
    }
}
