//! Runs a job, and keys its result by what it used outside its folder.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use mlkiln_exec::{
    Access, Job, Observation, Segment, Staged, Tool, Use, Workspace, observing_available, secret_in,
};
use mlkiln_graph::{Node, Run};
use mlkiln_plan::OUT;

use crate::label::Label;
use crate::machine::{LARGEST_TEXT, Machine};

/// All that `job` uses where it lies.
fn tools_of(job: &Job<'_>) -> Vec<Tool> {
    [&job.programs[..], &job.tools].concat()
}

/// Has the result of `node`, which runs `job`, used only while what the job used is unchanged.
pub fn declare(node: Node, job: &Job<'_>, machine: &Arc<Machine>) -> Node {
    let machine = machine.clone();
    let tools = tools_of(job);
    node.observed(move |label| Ok(machine.recall(label, &tools)))
}

/// Like [`execute`], for a job whose declared key can stand in where this machine cannot observe.
/// There it runs as any other job does, and machines that can observe do not use its result.
pub fn execute_unconfined(
    run: &mut Run<'_>,
    job: &Job<'_>,
    machine: &Machine,
) -> Result<Workspace> {
    if observing_available().is_ok() {
        return execute(run, job, machine);
    }
    let label = Label::Confinement.to_string();
    run.note_observed(&label, machine.examine(&label, &[])?);
    run.execute(job)
}

/// Runs `job`, and reports to `run` all that it depends on besides its declared inputs.
pub fn execute(run: &mut Run<'_>, job: &Job<'_>, machine: &Machine) -> Result<Workspace> {
    let (ran, observation) = run.execute_observed(job);
    // This comes first, since a file that is not delivered yet also fails the command.
    refuse_delivered_files(&observation, &machine.root)?;
    if !matches!(observation, Observation::Complete { wrote: false, .. }) {
        machine.forget();
    }
    let workspace = ran?;
    report(run, job, machine, observation)?;
    Ok(workspace)
}

/// Reports to `run` what lay [behind the links](Workspace::behind_links) among the outputs of `job`.
/// Call it once they are stored, so that a change meanwhile is noticed.
pub fn report_links(
    run: &mut Run<'_>,
    job: &Job<'_>,
    machine: &Machine,
    behind_links: Observation,
) -> Result<()> {
    refuse_delivered_files(&behind_links, &machine.root)?;
    report(run, job, machine, behind_links)
}

fn report(
    run: &mut Run<'_>,
    job: &Job<'_>,
    machine: &Machine,
    observation: Observation,
) -> Result<()> {
    let tools = tools_of(job);
    let depend_on = |run: &mut Run<'_>, label: &Label| {
        let text = label.to_string();
        machine.examine(&text, &tools).map(|digest| run.note_observed(&text, digest))
    };
    match observation {
        // A job that ran on a farm may have tools that this machine has not installed.
        Observation::Complete { accesses, .. } if accesses.is_empty() => {}
        Observation::Complete { accesses, .. } => {
            let labels = labels_of(&accesses, job, run, machine)?;
            let examined = labels.iter().try_for_each(|label| depend_on(run, label));
            // Only now, so that no change can slip in between this check and the digests.
            if let Some(Access { path, .. }) = accesses.iter().find(|it| !it.is_unchanged()) {
                run.forbid_reuse(format_args!("{} changed while it ran", path.display()));
            } else if let Err(error) = examined {
                run.forbid_reuse(format_args!("{error:#}"));
            }
            if let Some(name) = accesses.iter().find_map(|access| secret_in(job, &access.path)) {
                run.forbid_reuse(format_args!("it used a path that holds the secret {name}"));
            }
        }
        Observation::Confined => depend_on(run, &Label::Confinement)?,
        Observation::Remote => depend_on(run, &Label::Farm)?,
        Observation::Incomplete(why) => run.forbid_reuse(why),
    }
    Ok(())
}

/// Fails if the task used something in `out/`, which holds whatever an earlier build left there.
fn refuse_delivered_files(observation: &Observation, root: &Path) -> Result<()> {
    let Observation::Complete { accesses, .. } = observation else { return Ok(()) };
    let out = root.join(OUT);
    let out = out.canonicalize().unwrap_or(out);
    let inside = accesses.iter().filter_map(|access| access.path.strip_prefix(&out).ok());
    let inside: BTreeSet<_> = inside.filter(|path| !path.as_os_str().is_empty()).collect();
    // A folder that only lies on the way to a file needs no entry.
    let mut paths = inside.iter().peekable();
    let mut entries = Vec::new();
    while let Some(path) = paths.next() {
        if paths.peek().is_none_or(|next| !next.starts_with(path)) {
            entries.push(Path::new(OUT).join(path).to_string_lossy().into_owned());
        }
    }
    if let Some(first) = entries.first() {
        bail!(
            "it used {first} in the project's folder, where an older build's file may lie\n\
             in a task, add `inputs = {:?}`, and let the command use that relative path",
            &entries[..entries.len().min(10)]
        );
    }
    Ok(())
}

fn labels_of(
    accesses: &[Access],
    job: &Job<'_>,
    run: &Run<'_>,
    machine: &Machine,
) -> Result<Vec<Label>> {
    let root = &machine.root;
    // If the declared key holds the project's path, a copy of the project reads these same files.
    let is_portable = accesses.iter().any(|access| access.path.starts_with(root))
        && !names_project(job, run, machine)?;
    let mut labels = Vec::new();
    let mut declared_files = Vec::new();
    for tool in &job.tools {
        let place = fs_err::canonicalize(tool.root()?)?;
        if place.is_file() {
            declared_files.push(place);
        } else if accesses.iter().any(|access| access.path.starts_with(&place)) {
            labels.push(Label::ToolPlace(tool.name().to_owned()));
        }
    }
    for Access { path, used, .. } in accesses {
        if declared_files.contains(path) {
            continue;
        }
        let named = match path.strip_prefix(root) {
            Ok(inside) if is_portable => Path::new(".").join(inside),
            _ => path.clone(),
        };
        labels.push(match used {
            // The folders on the way to the project are there wherever it is, and `out/` may be.
            Use::Looked if root.starts_with(path) || *path == root.join(OUT) => continue,
            Use::Looked => Label::Entry(named),
            Use::Read if is_portable && holds_project_path(path, machine) => {
                Label::PortableContent(named)
            }
            Use::Read => Label::Content(named),
            Use::Listed(own) => Label::Listing(named, own.clone()),
        });
    }
    // A tool that uses files around it would use others in another place, as Python does in
    // another virtual environment.
    for tool in &job.programs {
        let path = tool.root()?;
        let folder = path.parent().unwrap_or(&path);
        let homes = [fs_err::canonicalize(folder)?.join("tool"), fs_err::canonicalize(&path)?];
        let homes = homes.map(|program| installation_of(&program));
        if accesses.iter().any(|access| homes.iter().any(|home| access.path.starts_with(home))) {
            labels.push(Label::ToolPlace(tool.name().to_owned()));
        }
    }
    Ok(labels)
}

/// The folder above the one that holds `program`, such as `/usr` for `/usr/bin/cc`.
fn installation_of(program: &Path) -> PathBuf {
    program.ancestors().take(3).last().unwrap_or(program).to_owned()
}

fn holds_project_path(file: &Path, machine: &Machine) -> bool {
    file.metadata().is_ok_and(|found| found.is_file() && found.len() <= LARGEST_TEXT)
        && std::fs::read(file).is_ok_and(|bytes| machine.is_named_in(&bytes))
}

/// Whether the job's command, variables or input files spell out the project's path.
fn names_project(job: &Job<'_>, run: &Run<'_>, machine: &Machine) -> Result<bool> {
    let texts = job.commands.iter().flat_map(|command| &command.arguments);
    let mut segments = texts.chain(job.env.values()).chain(&job.path).flat_map(|text| &text.0);
    if segments
        .any(|it| matches!(it, Segment::Literal(text) if machine.is_named_in(text.as_bytes())))
    {
        return Ok(true);
    }
    for staged in job.inputs.values() {
        let bytes = match staged {
            Staged::Source(source) if source.size() <= LARGEST_TEXT => source.read()?,
            Staged::Stored(content) if content.size() <= LARGEST_TEXT => {
                run.store().read_content(content)?
            }
            _ => continue,
        };
        if machine.is_named_in(&bytes) {
            return Ok(true);
        }
    }
    Ok(false)
}
