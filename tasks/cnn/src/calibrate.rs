//! The node that finds the range of each tensor, which is the same for every chip and batch size.

use anyhow::Result;
use mlkiln_graph::{Graph, Node, NodeRef};

use crate::arguments::Arguments;
use crate::samples::{self, Samples};
use crate::scripts::{Script, Scripts, estimate};
use crate::transformed::{CALIBRATION_TABLE, TOP, Transformed};

const CALIBRATE: Script =
    Script { file: "run_calibration.py", key: "calibration_args", inaccurate: "it is inaccurate" };

/// Adds the node `id`, whose output is [`CALIBRATION_TABLE`].
pub fn calibrate(
    graph: &Graph,
    scripts: &Scripts,
    id: String,
    model: Transformed,
    samples: Samples,
    arguments: &Arguments,
) -> Result<NodeRef> {
    let mut words = vec![
        TOP.to_owned(),
        format!("--dataset={}", samples::FOLDER),
        format!("-o={CALIBRATION_TABLE}"),
    ];
    words.extend(arguments.words());
    let mut job = scripts.job(&CALIBRATE, words);
    job.output(CALIBRATION_TABLE)?;
    let node = Node::new(id, "cnn calibration", crate::logic::CALIBRATE).estimate(estimate(60.0));
    let node = samples.declare(arguments.declare(model.declare(scripts.declare(node, &job))?));
    Ok(graph.add(node, move |run| {
        let mut job = job.clone();
        model.stage(run, &mut job)?;
        samples.stage(run, &mut job)?;
        let workspace = CALIBRATE.run(run, &job)?;
        let table = fs_err::read_to_string(workspace.path(CALIBRATION_TABLE))?;
        run.output_bytes(CALIBRATION_TABLE, without_time(&table))
    }))
}

/// A calibration table without the comment that says when it was made.
fn without_time(table: &str) -> String {
    let is_time = |line: &str| line.starts_with("# gene") && line.contains(" time: ");
    table.split_inclusive('\n').filter(|line| !is_time(line)).collect()
}
