//! Keeps a failed job as a folder that stands alone, fit to attach to a bug report.
//!
//! ```text
//! inputs/    the job's folder before the first command
//! work/      the same after the failure
//! repeat.sh  copies inputs/ to a new folder and runs the commands there
//! ```

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use mlkiln_cache::{Mode, Scratch, Store};

use crate::secrets::Masker;
use crate::workspace::{create, quote};
use crate::{Job, SYSTEM_PATH, Segment, Text, Workspace};

pub(crate) fn keep(job: &Job<'_>, failed: &Workspace, store: &Store, folder: &Path) -> Result<()> {
    Scratch::remove(folder);
    copy_tree(job, failed.folder(), &folder.join("work"))?;
    let staged = Workspace::stage(job, store, store.scratch())?;
    copy_tree(job, staged.folder(), &folder.join("inputs"))?;
    let mut script = create(&folder.join("repeat.sh"), Mode::Executable)?;
    Ok(script.write_all(&script_for(job)?)?)
}

fn script_for(job: &Job<'_>) -> Result<Vec<u8>> {
    let mut script =
        b"#!/bin/sh\n# Repeats the commands of a failed mlkiln node in a new folder.\n\
        # Set the TOOL_ variables to use tools that are installed elsewhere.\n\
        # Set the variables that were passed from the caller; their values are not kept.\nset -eu\numask 022\n"
            .to_vec();
    let tools: Vec<_> = job.tools.iter().chain(&job.programs).collect();
    for (index, tool) in tools.iter().enumerate() {
        writeln!(script, "# {:?}, content {}", tool.name(), tool.digest())?;
        write!(script, "[ -n \"${{TOOL_{index}:-}}\" ] || TOOL_{index}=")?;
        script.extend(quote(tool.root()?.as_os_str().as_bytes()));
        script.push(b'\n');
    }
    script.extend(b"root=$(mktemp -d)\necho \"working in $root/work\" >&2\n");
    script.extend(b"cp -R \"$(dirname \"$0\")/inputs\" \"$root/work\"\n");
    script.extend(b"chmod -R u=rwX,go=rX \"$root/work\"\n");
    script.extend(b"mkdir \"$root/home\" \"$root/tmp\" \"$root/tools\" \"$root/bin\"\n");
    for (index, tool) in tools.iter().enumerate() {
        let name = word(&tool.name().into());
        if index < job.tools.len() {
            writeln!(script, "ln -s \"$TOOL_{index}\" \"$root/tools/\"{name}")?;
        } else {
            writeln!(
                script,
                "printf '#!/bin/sh\\nexec \"$TOOL_{index}\" \"$@\"\\n' >\"$root/bin/\"{name}"
            )?;
            writeln!(
                script,
                "chmod +x \"$root/bin/\"{name}; ln -s \"$TOOL_{index}\" \"$root/tools/\"{name}"
            )?;
        }
    }
    let path = word(&Text::search_path(job.path.iter().cloned().chain([SYSTEM_PATH.into()])));
    write!(
        script,
        "run() {{\n  env -i PWD=\"$PWD\" HOME=\"$root/home\" TMPDIR=\"$root/tmp\" PATH=\"$root/bin:\"{path}"
    )?;
    for index in job.tools.len()..tools.len() {
        write!(script, " TOOL_{index}=\"$TOOL_{index}\"")?;
    }
    for name in job.secrets.keys().chain(job.env.keys().filter(|name| job.passed.contains(*name))) {
        // The value is taken from whoever runs the script.
        let quoted = shell_words::quote(name);
        write!(script, " \\\n    {quoted}=\"$(printenv {quoted})\"")?;
    }
    for (name, value) in job.env.iter().filter(|(name, _)| !job.passed.contains(*name)) {
        write!(script, " \\\n    {}", word(&(Text::from(format!("{name}=")) + value.clone())))?;
    }
    script.extend(b" \\\n    \"$@\"\n}\n");
    for command in &job.commands {
        let folder = command.folder.iter().fold(Text::work(), |work, f| work + "/" + f.as_str());
        let words: Vec<_> = command.arguments.iter().map(word).collect();
        writeln!(script, "cd {}\nrun {}", word(&folder), words.join(" "))?;
    }
    for output in &job.outputs {
        writeln!(script, "ls -d {}", word(&(Text::work() + "/" + output.as_str())))?;
    }
    Ok(script)
}

fn word(text: &Text) -> String {
    let segment = |segment: &Segment| match segment {
        Segment::Literal(text) => shell_words::quote(text).into_owned(),
        Segment::Work => "\"$root/work\"".to_owned(),
        Segment::Tool(name) => format!("\"$root/tools/\"{}", shell_words::quote(name)),
    };
    if text.0.is_empty() { "''".to_owned() } else { text.0.iter().map(segment).collect() }
}

/// Copies a folder, with the job's secret and passed values masked.
fn copy_tree(job: &Job<'_>, from: &Path, to: &Path) -> Result<()> {
    let mut masker = Masker::of(job);
    for entry in walkdir::WalkDir::new(from) {
        let entry = entry?;
        let mut name = Vec::new();
        masker.copy(entry.path().strip_prefix(from)?.as_os_str().as_bytes(), &mut name)?;
        let copy = to.join(OsStr::from_bytes(&name));
        if entry.file_type().is_dir() {
            fs_err::create_dir_all(copy)?;
        } else if entry.file_type().is_file() {
            let file = fs_err::File::create(copy)?;
            file.set_permissions(fs_err::metadata(entry.path())?.permissions())?;
            masker.copy(fs_err::File::open(entry.path())?, file)?;
        }
    }
    Ok(())
}
