//! The node that quantises a transformed model, compiles it for a chip, and compares the results.

use anyhow::Result;
use mlkiln_graph::{Graph, Input, Node, NodeRef};
use mlkiln_tpu::bmodel;

use crate::arguments::Arguments;
use crate::chip::{BMODEL, Chip};
use crate::layers::ensure_known;
use crate::scripts::{Script, Scripts, estimate};
use crate::transformed::{CALIBRATION_TABLE, REFERENCE, TEST_INPUTS, TOP, TestInput, Transformed};

const QUANTIZE_TABLE: &str = "quantize_table.txt";

const DEPLOY: Script = Script {
    file: "model_deploy.py",
    key: "deploy_args",
    inaccurate: "the accuracy comparison on `test_input` failed; keep sensitive layers in a float \
                 format with `quantize_table`, calibrate on better samples, or lower `tolerance`",
};

/// What a deploy node needs besides the transformed model and its calibration.
pub struct Deployment {
    pub chip: &'static Chip,
    pub arguments: Arguments,
    pub quantize_table: Option<Input>,
    pub test: Option<TestInput>,
    /// Whether the compiled model takes the test input as it is, rather than preprocessed.
    pub takes_raw_images: bool,
}

/// A file that the script gets as `--FLAG=NAME`.
struct FileArgument {
    flag: &'static str,
    name: String,
    input: Input,
}

impl Deployment {
    /// The name of the node's output: `model.bmodel` or `model.cvimodel`.
    pub fn output(&self) -> String {
        format!("model.{}", self.chip.extension)
    }

    /// Adds the node `id`.
    pub fn add(
        &self,
        graph: &Graph,
        scripts: &Scripts,
        id: String,
        model: Transformed,
        calibration: Option<&Input>,
    ) -> Result<NodeRef> {
        let files = self.files(model, calibration)?;
        let compiled = self.output();
        let mut words = vec![format!("--mlir={TOP}"), format!("--model={compiled}")];
        words.extend(files.iter().map(|file| format!("--{}={}", file.flag, file.name)));
        words.extend(self.arguments.words());
        let mut job = scripts.job(&DEPLOY, words);
        job.output(&compiled)?;

        let node = Node::new(id, "cnn deploy", crate::logic::DEPLOY).estimate(estimate(20.0));
        let node = self.arguments.declare(model.declare(scripts.declare(node, &job))?);
        let node = files.iter().fold(node, |node, file| node.input(file.name.clone(), &file.input));
        let chip = self.chip;
        let quantize_table = self.quantize_table.clone();
        Ok(graph.add(node, move |run| {
            let mut job = job.clone();
            model.stage(run, &mut job)?;
            for file in &files {
                job.input(&file.name, run.stage(&file.input)?)?;
            }
            if let Some(table) = &quantize_table {
                let [table, module] = [run.read_input(table)?, run.read(model.0, TOP)?];
                ensure_known(&String::from_utf8_lossy(&table), &String::from_utf8_lossy(&module))?;
            }
            let workspace = DEPLOY.run(run, &job)?;
            if let Some(cosine) = lowest_cosine(&run.read_log()?) {
                run.note(format_args!("passed the accuracy comparison, cosine {cosine:.5}"));
            }
            match chip.extension {
                BMODEL => {
                    run.output(&compiled, bmodel::import(run.store(), &workspace.path(&compiled))?)
                }
                _ => run.keep(&workspace, &compiled),
            }
        }))
    }

    fn files(&self, model: Transformed, calibration: Option<&Input>) -> Result<Vec<FileArgument>> {
        let mut files = Vec::new();
        let mut add = |flag, name: &str, input: &Input| {
            files.push(FileArgument { flag, name: name.to_owned(), input: input.clone() });
        };
        if let Some(table) = calibration {
            add("calibration_table", CALIBRATION_TABLE, table);
        }
        if let Some(table) = &self.quantize_table {
            add("quantize_table", QUANTIZE_TABLE, table);
        }
        if let Some(test) = &self.test {
            add("test_reference", REFERENCE, &model.output(REFERENCE)?);
            match self.takes_raw_images {
                true => add("test_input", &test.name, &test.input),
                false => add("test_input", TEST_INPUTS, &model.output(TEST_INPUTS)?),
            }
        }
        Ok(files)
    }
}

/// The lowest cosine that the comparisons in `log` report.
fn lowest_cosine(log: &str) -> Option<f64> {
    let cosine =
        |line: &str| line.split_once("min_similarity = (")?.1.split(',').next()?.parse().ok();
    log.lines().filter_map(cosine).reduce(f64::min)
}
