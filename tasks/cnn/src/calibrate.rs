//! The node that finds the range of each tensor, which is the same for every chip and batch size.

use std::sync::Arc;

use anyhow::Result;
use mlkiln_cache::TreePath;
use mlkiln_graph::{Graph, Node, NodeRef};
use mlkiln_samples::{Samples, script};
use serde_json::json;

use crate::arguments::Arguments;
use crate::scripts::{Script, Scripts, estimate, modules};
use crate::transformed::{CALIBRATION_TABLE, TOP, Transformed};

const CALIBRATE: Script = Script {
    file: "run_calibration.py",
    modules: modules!["calibrate", "inputs"],
    key: "calibration_args",
    inaccurate: "it is inaccurate",
    is_quiet: false,
};

/// Adds the node `id`, whose output is [`CALIBRATION_TABLE`].
pub fn calibrate(
    graph: &Graph,
    scripts: &Arc<Scripts>,
    id: String,
    model: Transformed,
    samples: &Samples,
    arguments: &Arguments,
) -> Result<NodeRef> {
    let mut words = vec![TOP.to_owned(), format!("-o={CALIBRATION_TABLE}")];
    words.extend(arguments.words());
    let mut job = scripts.job(&CALIBRATE, words)?;
    job.optional_outputs.push(TreePath::new(CALIBRATION_TABLE)?);
    let scripts = scripts.clone();
    let arguments = arguments.clone();
    samples.with_samples(graph, &id.clone(), move |graph, samples, is_list| {
        let settings = json!({ "is_list": is_list });
        let node = Node::new(id.clone(), "cnn calibration", crate::logic::CALIBRATE);
        let node = model.declare(scripts.declare(node.estimate(estimate(60.0)), &job))?;
        let node = script::declare(arguments.declare(node), &settings, samples);
        let job = job.clone();
        let samples = samples.to_vec();
        Ok(graph.add(node, move |run| {
            let mut job = job.clone();
            model.stage(run, &mut job)?;
            script::stage(run, &mut job, &settings, &samples)?;
            let workspace = CALIBRATE.run(run, &job)?;
            script::answer::<()>(&workspace, &samples)?;
            let table = fs_err::read_to_string(workspace.path(CALIBRATION_TABLE))?;
            run.output_bytes(CALIBRATION_TABLE, without_time(&table))
        }))
    })
}

/// A calibration table without the comment that says when it was made.
fn without_time(table: &str) -> String {
    let is_time = |line: &str| line.starts_with("# gene") && line.contains(" time: ");
    table.split_inclusive('\n').filter(|line| !is_time(line)).collect()
}
