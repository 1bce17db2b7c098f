//! The user's own passes, and the stage that each belongs after.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use mlkiln_exec::Staged;
use mlkiln_graph::Run;
use mlkiln_plan::{Problem, Setting, Settings, Type};

use crate::backend::{Stage, Target};
use crate::opt::{Opt, was_rejected};

const LIST: Type = Type::List(&Type::Text);

/// What the key `passes` accepts.
pub const TYPE: Type = Type::Either(&[
    Type::Table(&[
        Setting::new("import", LIST, "Passes to run on the imported model."),
        Setting::new("torch", LIST, "Passes to run once it meets the Torch backend contract."),
        Setting::new("convert", LIST, "Passes to run while it has torch_c ops."),
        Setting::new("finalize", LIST, "Passes to run before the backend's contract check."),
        Setting::new("verify", LIST, "Passes to run last."),
    ]),
    LIST,
]);

/// Where a pass from a plain list goes: after the stage of the first row that starts its name.
const PLACES: &[(&str, Stage)] = &[
    ("convert-torch-conversion-to-mlprogram", Stage::Convert),
    ("torch-func-backend-type-conversion", Stage::Convert),
    ("torch-finalizing-", Stage::Finalize),
    ("torch-verify-", Stage::Verify),
    ("torch-", Stage::Torch),
    ("convert-torch-", Stage::Torch),
];

/// The passes to run after each stage, in MLIR's pipeline syntax.
#[derive(Default)]
pub struct Passes(BTreeMap<Stage, Vec<String>>);

impl Passes {
    pub fn read(settings: &Settings, target: Target) -> Result<Self, Problem> {
        let (mut passes, last) = (Self::default(), target.last_stage());
        for written in settings.texts("passes") {
            let pass = normal(settings, "passes", written)?;
            let name = pass.trim_start_matches("func.func(");
            let place = PLACES.iter().find(|(start, _)| name.starts_with(start));
            let stage = place.map_or(last, |(_, stage)| last.min(*stage));
            passes.0.entry(stage).or_default().push(pass);
        }
        let Some(table) = settings.table("passes") else { return Ok(passes) };
        for stage in Stage::ALL {
            for written in table.texts(stage.name()) {
                if stage > last {
                    let message =
                        format!("this target has no stage `{stage}`: it ends with `{last}`");
                    return Err(table.problem(stage.name(), message));
                }
                passes.0.entry(stage).or_default().push(normal(&table, stage.name(), written)?);
            }
        }
        Ok(passes)
    }

    pub fn after(&self, stage: Stage) -> &[String] {
        self.0.get(&stage).map_or(&[], Vec::as_slice)
    }
}

/// `NAME{OPTIONS}` for that, or for the command line's `--NAME=OPTIONS`.
fn normal(settings: &Settings, key: &str, written: &str) -> Result<String, Problem> {
    let pass = written.trim().trim_start_matches('-');
    let end = pass.find(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c));
    let (name, rest) = pass.split_at(end.unwrap_or(pass.len()));
    match rest.chars().next() {
        _ if name.is_empty() => {}
        None | Some('{' | '(') => return Ok(pass.to_owned()),
        Some('=') => return Ok(format!("{name}{{{}}}", &rest[1..])),
        Some(_) => {}
    }
    let problem = settings.item_problem(key, written, format_args!("`{written}` is not one pass"));
    Err(problem.help("write each as \"NAME\" or \"NAME{OPTION=VALUE}\""))
}

/// The pipeline for `passes`, with those that run on functions nested there.
pub fn pipeline(opt: &Opt, run: &mut Run<'_>, passes: &[String]) -> Result<String> {
    let mut nested = Vec::new();
    for pass in passes {
        // Only the tool knows its passes, and it tells by what it accepts for an empty module.
        let before = run.read_log()?.len();
        let tried = opt.transform(run, Staged::Bytes(b"module {}".to_vec()), pass);
        let log = run.read_log()?;
        let said = log.get(before..).unwrap_or(&log);
        match tried {
            Err(error) if !was_rejected(&error) => return Err(error),
            Err(_) if said.contains("does not refer to a registered pass") => {
                bail!("torch-mlir {} has no pass `{pass}`; check `passes`", opt.version)
            }
            Err(_) if said.contains("restricted to") || said.contains("unable to schedule") => {
                nested.push(format!("func.func({pass})"));
            }
            _ => nested.push(pass.clone()),
        }
    }
    Ok(nested.join(","))
}
