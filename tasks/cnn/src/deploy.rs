//! The node that quantises a transformed model, compiles it for a chip, and compares the results.

use anyhow::Result;
use mlkiln_graph::{Graph, Input, Node, NodeRef};
use mlkiln_tpu::bmodel;

use crate::arguments::Arguments;
use crate::chip::{BMODEL, Chip};
use crate::layers::ensure_known;
use crate::scripts::{Script, Scripts, estimate};
use crate::transformed::{
    CALIBRATION_TABLE, QUANTIZE_TABLE, REFERENCE, TEST_INPUTS, TOP, TestInput, Transformed,
};

const DEPLOY: Script = Script {
    file: "model_deploy.py",
    modules: &[],
    key: "deploy_args",
    inaccurate: "the accuracy comparison on `test_input` failed; for int8, set `mixed_precision` \
                 or calibrate on better samples; else use a finer format, or lower `tolerance`",
    is_quiet: false,
};

/// All that decides the arithmetic of a compiled model.
#[derive(Clone)]
pub struct Recipe {
    pub chip: &'static Chip,
    pub model: Transformed,
    pub arguments: Arguments,
    pub calibration: Option<Input>,
    pub quantize_table: Option<Input>,
}

/// How the toolchain compares each of its stages with the one before.
#[derive(Clone)]
pub struct Comparison {
    pub test: TestInput,
    pub arguments: Arguments,
    /// Whether the compiled model takes the test input as it is, rather than preprocessed.
    pub takes_raw_images: bool,
}

/// A file that the script gets as `--FLAG=NAME`.
pub struct FileArgument {
    flag: &'static str,
    pub name: String,
    pub input: Input,
}

impl FileArgument {
    fn new(flag: &'static str, name: &str, input: Input) -> Self {
        Self { flag, name: name.to_owned(), input }
    }

    fn word(&self) -> String {
        format!("--{}={}", self.flag, self.name)
    }
}

impl Recipe {
    /// The name of a deploy node's output: `model.bmodel` or `model.cvimodel`.
    pub fn output(&self) -> String {
        format!("model.{}", self.chip.extension)
    }

    /// The tables that the script reads.
    pub fn tables(&self) -> Vec<FileArgument> {
        let tables = [
            ("calibration_table", CALIBRATION_TABLE, &self.calibration),
            ("quantize_table", QUANTIZE_TABLE, &self.quantize_table),
        ];
        let given = |(flag, name, table): (_, _, &Option<Input>)| {
            Some(FileArgument::new(flag, name, table.clone()?))
        };
        tables.into_iter().filter_map(given).collect()
    }

    /// The arguments of `model_deploy.py`.
    pub fn words(&self) -> Vec<String> {
        let mut words = vec![format!("--mlir={TOP}"), format!("--model={}", self.output())];
        words.extend(self.tables().iter().map(FileArgument::word));
        words.extend(self.arguments.words());
        words
    }

    /// Adds the node `id`.
    pub fn deploy(
        &self,
        graph: &Graph,
        scripts: &Scripts,
        id: String,
        comparison: Option<&Comparison>,
    ) -> Result<NodeRef> {
        let Self { chip, model, quantize_table, .. } = self.clone();
        let mut files = self.tables();
        let mut words = self.words();
        let mut node = Node::new(id, "cnn deploy", crate::logic::DEPLOY).estimate(estimate(20.0));
        if let Some(comparison) = comparison {
            let test_files = comparison.files(model)?;
            words.extend(test_files.iter().map(FileArgument::word));
            words.extend(comparison.arguments.words());
            files.extend(test_files);
            node = comparison.arguments.declare(node);
        }
        let compiled = self.output();
        let mut job = scripts.job(&DEPLOY, words)?;
        job.output(&compiled)?;

        let node = self.arguments.declare(model.declare(scripts.declare(node, &job))?);
        let node = files.iter().fold(node, |node, file| node.input(file.name.clone(), &file.input));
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
}

impl Comparison {
    fn files(&self, model: Transformed) -> Result<[FileArgument; 2]> {
        let input = match self.takes_raw_images {
            true => FileArgument::new("test_input", &self.test.name, self.test.input.clone()),
            false => FileArgument::new("test_input", TEST_INPUTS, model.output(TEST_INPUTS)?),
        };
        Ok([FileArgument::new("test_reference", REFERENCE, model.output(REFERENCE)?), input])
    }
}

/// The lowest cosine that the comparisons in `log` report.
fn lowest_cosine(log: &str) -> Option<f64> {
    let cosine =
        |line: &str| line.split_once("min_similarity = (")?.1.split(',').next()?.parse().ok();
    log.lines().filter_map(cosine).reduce(f64::min)
}
