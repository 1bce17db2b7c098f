//! The user's own passes, and the stage that each belongs after.

use mlkiln_import::lowering::{Passes, Stage};
use mlkiln_plan::{Problem, Settings};

/// Where a pass from a plain list goes: after the stage of the first row that starts its name.
const PLACES: &[(&str, Stage)] = &[
    ("convert-torch-conversion-to-mlprogram", Stage::Convert),
    ("torch-func-backend-type-conversion", Stage::Convert),
    ("torch-finalizing-", Stage::Finalize),
    ("torch-verify-", Stage::Verify),
    ("torch-", Stage::Torch),
    ("convert-torch-", Stage::Torch),
];

/// Reads the key `passes` of a target whose stages end with `last`.
pub fn read_passes(settings: &Settings, last: Stage) -> Result<Passes, Problem> {
    let mut passes = Passes::new();
    for written in settings.texts("passes") {
        let pass = in_pipeline_syntax(settings, "passes", written)?;
        let name = pass.trim_start_matches("func.func(");
        let place = PLACES.iter().find(|(start, _)| name.starts_with(start));
        let stage = place.map_or(last, |(_, stage)| last.min(*stage));
        passes.entry(stage).or_default().push(pass);
    }
    let Some(table) = settings.table("passes") else { return Ok(passes) };
    for stage in Stage::ALL {
        for written in table.texts(stage.name()) {
            if stage > last {
                let message = format!("this target has no stage `{stage}`: it ends with `{last}`");
                return Err(table.problem(stage.name(), message));
            }
            let pass = in_pipeline_syntax(&table, stage.name(), written)?;
            passes.entry(stage).or_default().push(pass);
        }
    }
    Ok(passes)
}

/// A pass as `NAME{OPTIONS}`, also if it is written as on a command line: `--NAME=OPTIONS`.
fn in_pipeline_syntax(settings: &Settings, key: &str, written: &str) -> Result<String, Problem> {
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
