//! The bridge: upstream's own converters as a front end, for all that the Rust one does not know.
//!
//! ```text
//! TARGET:survey -> TARGET:pieces -> GROUP:convert -> PIECE:mlir -> PIECE:bmodel -> TARGET:combine
//! ```
//!
//! Planning adds only the survey, whose result says which groups and pieces there are. Python is
//! installed and started only if a survey or a group has to run. Weights that a converter wrote are
//! stored, unlike those of the Rust front end, because making them again needs Python.

mod conversion;
mod coverage;
mod group;
mod model;
mod nodes;
mod piece;
mod server;
mod survey;

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use mlkiln_graph::NodeRef;
use mlkiln_plan::Planned;

use self::conversion::Conversion;
pub use self::model::Model;
use self::nodes::Roots;
use self::server::Server;
use crate::assemble::{Assembly, last_step, main_output};
use crate::config_folder::{CONFIG_FOLDER, add_config};
use crate::location::Finder;
use crate::reader::{Opened, Stored};

/// A rough allowance for the kernels and templates of a model whose pieces are not known yet.
const COMPILE_SECONDS: f32 = 30.0;

/// Plans a target.
pub fn plan(finder: Finder, assembly: &Assembly, opened: &Opened) -> Result<Planned> {
    let Finder { planner, settings } = finder;
    let Assembly { graph, target, options, .. } = *assembly;
    let model = Model::new(finder, options, opened)?;
    let checkpoint =
        if let Stored::Folder(checkpoint) = &opened.stored { Some(checkpoint) } else { None };
    let store = planner.store();
    let server = planner.shared("", || {
        let python = mlkiln_toolchain::python(planner, &mlkiln_toolchain::UPSTREAM)?;
        Ok(Server::new(python, assembly.compiler.tool().clone(), store.clone()))
    })?;
    let conversion = Arc::new(Conversion::new(server, store.clone(), model, options));
    let surveyed = survey::add(graph, &conversion, &Arc::new(settings.clone()), options);
    let copied_config = checkpoint.map(|checkpoint| add_config(graph, target, checkpoint, None));

    let roots = Arc::new(OnceLock::new());
    let pieces = add_pieces(assembly, conversion, surveyed, copied_config, roots.clone());
    let later = |step: &str, pick: fn(&Roots) -> NodeRef| {
        let roots = roots.clone();
        graph.then(format!("{target}:{step}"), [pieces], move |_, _| {
            roots.get().map(pick).context("internal error: the pieces have not been added")
        })
    };
    let (to, from) = main_output(target, options);
    let planned = Planned::new()
        .add(&to, later(last_step(options), |roots| roots.model), from)?
        .add(CONFIG_FOLDER, later("config-folder", |roots| roots.config), CONFIG_FOLDER)?
        .after(pieces)
        .pieces_after(pieces);
    Ok(match options.only_mlir {
        true => planned,
        false => planned.after(later("tensors", |roots| roots.coverage)),
    })
}

/// Adds `TARGET:pieces`, which fills `roots` once the survey is known. A command may go over the
/// graph several times; the pieces are added the first time.
fn add_pieces(
    assembly: &Assembly,
    conversion: Arc<Conversion>,
    surveyed: NodeRef,
    copied_config: Option<NodeRef>,
    roots: Arc<OnceLock<Roots>>,
) -> NodeRef {
    let compiler = assembly.compiler.clone();
    let target = assembly.target.to_owned();
    let options = assembly.options.clone();
    let seconds = COMPILE_SECONDS + conversion.model.size() as f32 * group::SECONDS_PER_BYTE;
    assembly.graph.then_estimated(
        format!("{target}:pieces"),
        [surveyed],
        seconds,
        move |graph, done| {
            if let Some(roots) = roots.get() {
                return Ok(roots.decisions);
            }
            let assembly =
                Assembly { graph, compiler: &compiler, target: &target, options: &options };
            let survey = (surveyed, done.facts(surveyed)?);
            let added = nodes::add(&assembly, &conversion, survey, copied_config)?;
            Ok(roots.get_or_init(|| added).decisions)
        },
    )
}
