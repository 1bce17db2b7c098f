//! The shell script that gives a job, on a worker, the surroundings that it has here.
//!
//! ```text
//! mlkiln/run        the script          mlkiln/tools/     each tool, and each program's file
//! mlkiln/inputs/    the job's folder    mlkiln/work/      a copy of it, since inputs may be read-only
//! mlkiln/failed     the index of the command that failed, if one did
//! ```

use anyhow::Result;
use mlkiln_exec::{Job, SYSTEM_PATH, Segment, Text};
use shell_words::quote;

pub const SCRIPT: &str = "mlkiln/run";
pub const INPUTS: &str = "mlkiln/inputs";
pub const TOOLS: &str = "mlkiln/tools";
pub const WORK: &str = "mlkiln/work";
pub const FAILED: &str = "mlkiln/failed";

/// A program is keyed by its bytes. The worker's own copy runs if it has those bytes, because it can
/// find the files beside it; else the one that was sent.
const PRELUDE: &str = r#"set -eu
umask 022
exec 2>&1 </dev/null
cd mlkiln
root=$(pwd -P)
mkdir -p work home tmp bin
cp -RL inputs/. work
chmod -R u+w work
program() {
  file=$root/tools/$1
  if cmp -s "$file" "$2"; then file=$2; fi
  printf '#!/bin/sh\nexec '"'%s'"' "$@"\n' "$(printf %s "$file" | sed "s/'/'\\\\''/g")" >"bin/$1"
  chmod +x "bin/$1"
}
failed() {
  status=$?
  echo "$1" >"$root/failed"
  exit $status
}
"#;

pub fn script(job: &Job<'_>) -> Result<String> {
    let mut script = format!("PATH={SYSTEM_PATH}\n{PRELUDE}");
    for program in &job.programs {
        script += &format!(
            "program {} {}\n",
            quote(program.name()),
            quote(&program.root()?.to_string_lossy())
        );
    }
    let path = word(&Text::search_path(job.path.iter().cloned().chain([SYSTEM_PATH.into()])));
    script += &format!(
        "run() {{\n  env -i PWD=\"$PWD\" HOME=\"$root/home\" TMPDIR=\"$root/tmp\" PATH=\"$root/bin:\"{path}"
    );
    for (name, value) in &job.env {
        script += &format!(" \\\n    {}", word(&(Text::from(format!("{name}=")) + value.clone())));
    }
    script += " \\\n    \"$@\"\n}\n";
    for (index, command) in job.commands.iter().enumerate() {
        let folder =
            command.folder.iter().fold(Text::work(), |work, folder| work + "/" + folder.as_str());
        let words: Vec<_> = command.arguments.iter().map(word).collect();
        script += &format!("cd {}\nrun {} || failed {index}\n", word(&folder), words.join(" "));
    }
    Ok(script)
}

fn word(text: &Text) -> String {
    let part = |part: &Segment| match part {
        Segment::Literal(text) => quote(text).into_owned(),
        Segment::Work => "\"$root/work\"".to_owned(),
        Segment::Tool(name) => format!("\"$root/tools/\"{}", quote(name)),
    };
    if text.0.is_empty() { "''".to_owned() } else { text.0.iter().map(part).collect() }
}
