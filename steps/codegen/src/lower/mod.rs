//! From a parsed module to a [`Program`]: inlining calls, and verifying each operation.
//!
//! Whatever passes here indexes within bounds, so the C that is written from it does too.

mod arguments;
mod bytes;
mod checks;
mod contraction;
mod control;
mod convolution;
mod elementwise;
mod indexing;
mod lowering;
mod reduction;
mod shape;
mod table;
mod tiling;

use anyhow::{Context, Result, anyhow, bail};
use mlkiln_stablehlo::{Function, Module, Operation, Region};

use crate::options::{Options, Profile};
use crate::program::{Block, Builder, Op, Program};
use lowering::{Lowering, placed};
pub use table::{is_supported, supported_ops};

/// The entry function of `module` as a program.
pub fn lower(module: &Module, options: &Options) -> Result<Program> {
    let entry = entry(module, options.entry.as_deref())?;
    // Folding would do the work that the module's checks are there to test.
    let checks = module.functions.iter().any(|function| has_checks(&function.body));
    let build = Builder::new(options.fold.unwrap_or(!checks), options.profile == Profile::Host);
    let mut lowering = Lowering::new(module, build, table::apply_rule);
    let types = entry.body.arguments.iter().map(|(_, ty)| ty.clone());
    let arguments: Vec<_> = types.map(|ty| lowering.build.push(ty, Op::Argument, &[])).collect();
    let results =
        lowering.call(entry, &arguments).map_err(|e| placed(e, entry.position, "func.func"))?;
    let results = results.into_iter().map(|id| lowering.build.copy(id, true)).collect();
    Ok(Program { main: Block { number: 0, arguments, results }, ..lowering.build.program })
}

fn entry<'a>(module: &'a Module, asked: Option<&str>) -> Result<&'a Function> {
    let named = |name: &str| module.functions.iter().find(|function| function.name == name);
    let mut seen = std::collections::HashSet::new();
    if let Some(again) = module.functions.iter().find(|function| !seen.insert(&function.name)) {
        let error = anyhow!("@{} is defined twice", again.name.escape_debug());
        return Err(placed(error, again.position, "func.func"));
    }
    let public: Vec<_> = module.functions.iter().filter(|function| function.public).collect();
    let names = || {
        let names = public.iter().take(20).map(|f| format!("@{}", f.name.escape_debug()));
        names.collect::<Vec<_>>().join(", ")
    };
    match (asked, named("main"), &public[..]) {
        (Some(name), ..) => named(name.trim_start_matches('@'))
            .with_context(|| format!("the module has no function `{name}`; it has {}", names())),
        (None, Some(main), _) => Ok(main),
        (None, None, [only]) => Ok(only),
        (None, None, []) => bail!("the module has no public function"),
        _ => bail!("the module has no @main; choose one of {} with `entry`", names()),
    }
}

fn has_checks(region: &Region) -> bool {
    let checks = |operation: &Operation| {
        operation.name.contains("check.") || operation.regions.iter().any(has_checks)
    };
    region.operations.iter().any(checks)
}
