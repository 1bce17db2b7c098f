//! Measures a built model against its checkpoint, as nodes that each hold one layer.
//!
//! ```text
//! TARGET:text -> embedding:reference -> block_0:reference -> … -> lm_head:reference
//!             -> embedding:eval      -> block_0:eval      -> … -> TARGET:eval -> TARGET:gate
//! ```
//!
//! The first line depends on no chip or mode, so all variants of a model share its results. The second
//! takes its weights from the pieces' bmodels.

mod gate;
mod measure;
mod pieces;
mod reference;
mod request;
mod windows;

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use mlkiln_graph::NodeRef;
use mlkiln_plan::{Planned, Planner, Settings};
use mlkiln_tpu::Compiler;

pub use self::measure::Measurement;
pub use self::pieces::BuiltPieces;
use self::reference::Reference;
pub use self::request::{Request, limits};
use self::windows::Windows;
use crate::built::Built;
use crate::location::Finder;
use crate::native::FloatModel;
use crate::reader::open_reference;
use crate::text::add_tokens;

/// The nodes that measure one target.
pub struct Evaluation {
    /// Fails if the text is of no use. It needs no weights.
    pub text: NodeRef,
    /// Its facts are the [`Measurement`].
    pub figures: NodeRef,
}

impl Evaluation {
    /// Adds the nodes that measure the target with these `settings`, which is `built`.
    pub fn add(
        planner: &Planner,
        settings: &Settings,
        built: &Built,
        request: Request,
    ) -> Result<Self> {
        let graph = planner.graph();
        let target = settings.name().to_owned();
        let pieces = BuiltPieces::of(Compiler::of(planner)?, settings, built)?;
        let window = built.options.max_input_length.min(request.tokens as u64);
        ensure!(
            window > 1,
            settings
                .problem("max_input_length", "windows of one token leave nothing to predict")
                .help("raise `max_input_length` and `seq_length`")
        );
        let model = match open_reference(Finder { planner, settings })? {
            Some(reference) => {
                let model = FloatModel::new(&reference, &built.options, window)?;
                ensure_same_sizes(
                    settings,
                    &model,
                    &FloatModel::new(&built.checkpoint, &built.options, window)?,
                )?;
                model
            }
            None => FloatModel::new(&built.checkpoint, &built.options, window)?,
        };

        let id = format!("{target}:text");
        let name = request.text.name.clone();
        let tokens = add_tokens(graph, id, request.text, &built.checkpoint, Some(request.tokens))?;
        let windows = Windows::add(graph, &target, tokens, name, request.tokens, window as usize);
        let reference = Arc::new(Reference::add(graph, &target, model, windows));
        // A piece may be added only as the graph runs, so all are known once the model is whole.
        let after = [built.model, windows.tokens];
        let id = format!("{target}:eval");
        let figures = graph.then_estimated(id, after, reference.seconds, move |graph, _| {
            measure::add(graph, &target, pieces.add(graph)?, &reference)
        });
        Ok(Self { text: windows.tokens, figures })
    }
}

/// Makes the delivery of a target wait for its gate, if its `eval` has a limit.
pub fn add_gate(planner: &Planner, settings: &Settings, planned: Planned) -> Result<Planned> {
    let limits = limits(settings)?;
    if limits.is_empty() {
        return Ok(planned);
    }
    let Some(built) = Built::of(planner, settings.name()) else {
        let message = "only the Rust front end's models can be measured, and upstream's converter makes this one";
        bail!(settings.problem("eval", message).help("remove the limits"));
    };
    let request = Request::read(planner, settings, None, None)?;
    let figures = Evaluation::add(planner, settings, &built, request)?.figures;
    Ok(planned.after(gate::add(planner.graph(), settings, figures, limits)))
}

fn ensure_same_sizes(settings: &Settings, reference: &FloatModel, own: &FloatModel) -> Result<()> {
    let [theirs, ours] = [reference, own].map(|FloatModel { blocks, hidden, vocab, .. }| {
        format!("{} layers of width {hidden} and {vocab} tokens", blocks.len())
    });
    if theirs != ours {
        let message = format_args!("`reference` has {theirs}, but `model` has {ours}");
        bail!(
            settings
                .problem("reference", message)
                .help("name the checkpoint that `model` was made from")
        );
    }
    Ok(())
}
