//! `mlkiln eval`: measures a target's C on a dataset.

use mlkiln_plan::commands::MeasureCommand;
use mlkiln_samples::{eval_flags, run_eval};

use crate::plan::measure;

pub const COMMAND: MeasureCommand = MeasureCommand {
    flags: eval_flags,
    run: |_, project, selected, given| run_eval(project, selected, given, |_| None, measure),
};
