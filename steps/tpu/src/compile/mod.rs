//! Runs the real compiler on one piece, and again if it lacked a kernel.

mod jobs;
pub(crate) mod steps;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use mlkiln_cache::Store;
use mlkiln_exec::{Job, Staged, Tool, Workspace};
use mlkiln_graph::{Estimate, Node, Run};

use self::jobs::{KERNEL_REQUEST, RETRY};
use crate::bmodel;
use crate::deploy::Deploy;
use crate::kernels::{Kernels, Request, private_cache};
use crate::npz::write_npz;
use crate::paths::{BMODEL, IO_CONFIG, file};
use crate::piece::LoadedPiece;

/// What a compile takes whatever its weights, and for each of their elements. Both were measured
/// on pieces of 3 to 100 million elements.
const FIXED_COST: Estimate = Estimate { seconds: 0.2, memory: 100 << 20, disk: 20 << 20 };
const COST_PER_ELEMENT: Estimate = Estimate { seconds: 5e-8, memory: 16, disk: 12 };

/// What it takes to compile a piece whose weights have so many elements.
pub(crate) fn estimate(elements: u64) -> Estimate {
    Estimate {
        seconds: FIXED_COST.seconds + COST_PER_ELEMENT.seconds * elements as f32,
        memory: FIXED_COST.memory + COST_PER_ELEMENT.memory * elements,
        disk: FIXED_COST.disk + COST_PER_ELEMENT.disk * elements,
    }
}

/// A toolchain's `tpuc-opt`, and the kernels that it has asked for.
pub(crate) struct Backend {
    pub tpu_mlir: Tool,
    pub kernels: Kernels,
}

/// The jobs that make a bmodel of any piece with one set of options.
pub(crate) struct Compile {
    backend: Arc<Backend>,
    /// The target after which the nodes of kernels are named.
    target: String,
    from_top: Job<'static>,
    /// Goes on after the compiler has stopped to ask for a kernel.
    from_lowered: Job<'static>,
}

/// The job that lowers any piece with one set of options to the `tpu` dialect.
pub(crate) struct Lowering {
    tpu_mlir: Tool,
    job: Job<'static>,
}

impl Backend {
    /// Fails if this machine lacks a program that kernels are built with.
    pub fn new(tpu_mlir: Tool, cmake: Tool) -> Result<Self> {
        Ok(Self { kernels: Kernels::new(tpu_mlir.clone(), cmake)?, tpu_mlir })
    }

    /// The compile of a piece of `target`. `has_io_config` says whether the addresses of its inputs
    /// and outputs are given.
    pub fn compile(
        self: &Arc<Self>,
        target: &str,
        deploy: &Deploy,
        has_io_config: bool,
    ) -> Result<Compile> {
        let from_lowered = jobs::from_lowered(&self.tpu_mlir, deploy, has_io_config)?;
        let from_top = jobs::from_top(&from_lowered, deploy);
        Ok(Compile { backend: self.clone(), target: target.to_owned(), from_top, from_lowered })
    }

    /// The first step of a compile, alone.
    pub fn lowering(&self, deploy: &Deploy) -> Result<Lowering> {
        let job = jobs::lowering(&self.tpu_mlir, deploy)?;
        Ok(Lowering { tpu_mlir: self.tpu_mlir.clone(), job })
    }
}

impl Compile {
    /// Keys `node` on the toolchain and on the jobs.
    pub fn declare(&self, node: Node) -> Node {
        node.tool(&self.backend.tpu_mlir).job(&self.from_top).job(&self.from_lowered)
    }

    /// Compiles `piece`, and makes the results the outputs of the running node.
    pub fn run_and_keep(&self, run: &mut Run, piece: &LoadedPiece) -> Result<()> {
        run.set_method("compiled");
        let workspace = self.run(run, piece)?;
        if piece.deploy.save_io_alone_config {
            run.keep(&workspace, IO_CONFIG)?;
        }
        let content = bmodel::import(run.store(), &workspace.path(file::BMODEL))?;
        run.output(BMODEL, content)
    }

    /// Compiles `piece` to [`file::BMODEL`] in the workspace that is returned.
    pub fn run(&self, run: &mut Run, piece: &LoadedPiece) -> Result<Workspace> {
        let store = run.store().clone();
        let first = with_module(&self.from_top, &store, piece)?;
        self.run_with_kernels(run, piece, &first, &self.from_lowered)
    }

    /// Runs the job `first`. Whenever the compiler asks for a kernel, `again` goes on with it from the
    /// lowered module.
    fn run_with_kernels(
        &self,
        run: &mut Run,
        piece: &LoadedPiece,
        first: &Job<'_>,
        again: &Job<'static>,
    ) -> Result<Workspace> {
        let kernels = &self.backend.kernels;
        let mut lowered: Option<Workspace> = None;
        loop {
            let mut job = match &lowered {
                None => first.clone(),
                Some(earlier) => with_lowered_module(again, earlier)?,
            };
            if let Some(config) = &piece.io_config {
                job.input(file::IO_CONFIG, Staged::Bytes(config.clone().into()))?;
            }
            let given = kernels.known(piece.deploy.chip);
            private_cache::fill(&mut job, &given)?;

            let workspace = run.execute(&job)?;
            if let Ok(request) = fs_err::read(workspace.path(RETRY).join(KERNEL_REQUEST)) {
                run.log(
                    "mlkiln: the compiler stopped to ask for a kernel, and is run again with it\n",
                )?;
                let request = Request::parse(&request)?;
                ensure!(
                    !given.contains_key(&request.entry),
                    "the compiler asked again for a kernel that it was given"
                );
                kernels.provide(run, &self.target, piece.deploy.chip, &request)?;
                lowered = workspace.path(RETRY).join(file::LOWERED).exists().then_some(workspace);
            } else {
                ensure!(
                    workspace.path(file::BMODEL).exists(),
                    "`tpuc-opt` exited with status 0 but wrote no bmodel"
                );
                private_cache::check_nothing_was_dropped(workspace.folder())?;
                return Ok(workspace);
            }
        }
    }
}

impl Lowering {
    /// Keys `node` on the toolchain and on the job.
    pub fn declare(&self, node: Node) -> Node {
        node.tool(&self.tpu_mlir).job(&self.job)
    }

    /// Lowers `piece` to [`file::LOWERED`] in the workspace that is returned.
    pub fn run(&self, run: &mut Run, piece: &LoadedPiece) -> Result<Workspace> {
        let store = run.store().clone();
        run.execute(&with_module(&self.job, &store, piece)?)
    }
}

/// A copy of `job` whose folder holds the MLIR and the weights of `piece`.
pub(crate) fn with_module<'a>(
    job: &Job<'static>,
    store: &'a Store,
    piece: &'a LoadedPiece,
) -> Result<Job<'a>> {
    let mut job: Job<'a> = job.clone();
    let weights = Staged::Generated(Arc::new(|file| write_npz(store, &piece.tensors, file)));
    job.input(file::TOP, Staged::Bytes(piece.module.text.clone().into()))?
        .input(file::TOP_WEIGHTS, weights)?;
    Ok(job)
}

/// A copy of `job` whose folder holds the lowered module that an `earlier` try left.
fn with_lowered_module(job: &Job<'static>, earlier: &Workspace) -> Result<Job<'static>> {
    let mut job = job.clone();
    for name in [file::LOWERED, file::LOWERED_WEIGHTS] {
        let path = earlier.path(RETRY).join(name);
        if path.exists() {
            job.input(name, copy_of(path))?;
        }
    }
    Ok(job)
}

fn copy_of(path: PathBuf) -> Staged<'static> {
    Staged::Generated(Arc::new(move |file| {
        io::copy(&mut fs_err::File::open(&path)?.into_file(), file)?;
        Ok(())
    }))
}
