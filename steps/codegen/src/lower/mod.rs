//! From a parsed module to a [`Program`]: inlining calls, and verifying each operation.
//!
//! Whatever passes here indexes within bounds, so the C that is written from it does too.

mod arguments;
mod checks;
mod contraction;
mod control;
mod elementwise;
mod indexing;
mod reduction;
mod shape;
mod table;

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use mlkiln_stablehlo::{
    Diagnostic, Diagnostics, Function, MAX_NESTING, MAX_OPERATIONS, Module, Operation, Position,
    Region, Type,
};

use crate::options::{Options, Profile};
use crate::program::{Block, Builder, Id, Op, Program};
use arguments::Arguments;
pub use table::{is_supported, supported_ops};

/// The most values in the body of a reduction, a scatter or a sort.
const MAX_SCALAR_BODY: usize = 4096;

pub struct Lowering<'a> {
    module: &'a Module,
    functions: HashMap<&'a str, &'a Function>,
    build: Builder,
    /// The names in sight, the innermost region's last.
    scopes: Vec<HashMap<&'a str, Vec<Id>>>,
    depth: usize,
    lowered: usize,
}

pub fn lower(module: &Module, options: &Options) -> Result<Program> {
    let entry = entry(module, options.entry.as_deref())?;
    // Folding would do the work that the module's checks are there to test.
    let checks = module.functions.iter().any(|function| has_checks(&function.body));
    let build = Builder::new(options.fold.unwrap_or(!checks), options.profile == Profile::Host);
    let functions = module.functions.iter().map(|function| (&*function.name, function)).collect();
    let mut lowering =
        Lowering { module, functions, build, scopes: Vec::new(), depth: 0, lowered: 0 };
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

/// Gives `error` a place, unless an inner operation has.
fn placed(error: anyhow::Error, position: Position, name: &str) -> anyhow::Error {
    match error.is::<Diagnostics>() {
        true => error,
        false => Diagnostics::from(Diagnostic::new(position, format!("{name}: {error:#}"))).into(),
    }
}

/// Types as they are shown in messages.
fn listed(types: &[Type]) -> String {
    format!("({})", types.iter().map(Type::to_string).collect::<Vec<_>>().join(", "))
}

impl<'a> Lowering<'a> {
    fn types(&self, ids: &[Id]) -> Vec<Type> {
        ids.iter().map(|&id| self.build.ty(id).clone()).collect()
    }

    fn expect(&self, what: &str, ids: &[Id], types: &[Type]) -> Result<()> {
        let found = self.types(ids);
        ensure!(found == types, "{what} are {}, not {}", listed(&found), listed(types));
        Ok(())
    }

    fn call(&mut self, function: &'a Function, arguments: &[Id]) -> Result<Vec<Id>> {
        let callers = std::mem::take(&mut self.scopes);
        let results = self.inline(&function.body, arguments)?;
        self.scopes = callers;
        if let Some(declared) = &function.results {
            self.expect("the function's results", &results, declared)?;
        }
        Ok(results)
    }

    /// Lowers a region into the current block.
    fn inline(&mut self, region: &'a Region, arguments: &[Id]) -> Result<Vec<Id>> {
        ensure!(self.depth < 4 * MAX_NESTING, "calls are nested too deeply, or are recursive");
        let declared: Vec<_> = region.arguments.iter().map(|(_, ty)| ty.clone()).collect();
        self.expect("the arguments", arguments, &declared)?;
        let names = region.arguments.iter().zip(arguments);
        self.scopes.push(names.map(|((name, _), &id)| (&**name, vec![id])).collect());
        let outer = self.build.origin;
        self.depth += 1;
        let last =
            region.operations.split_last().filter(|(last, _)| last.name.ends_with(".return"));
        let (last, operations) = last.context("a body must end with a return")?;
        for operation in operations {
            self.operation(operation)
                .map_err(|e| placed(e, operation.position, &operation.name))?;
        }
        let results =
            self.operands(last).map_err(|error| placed(error, last.position, &last.name))?;
        self.depth -= 1;
        self.build.origin = outer;
        self.scopes.pop();
        Ok(results)
    }

    /// Lowers a region that works on tensors. Its results are copies.
    fn block(&mut self, region: &'a Region, arguments: &[Type]) -> Result<Block> {
        let (mut block, outer) = self.build.open(arguments, false);
        let results = self.inline(region, &block.arguments)?;
        block.results = results.into_iter().map(|id| self.build.copy(id, true)).collect();
        self.build.close(outer);
        Ok(block)
    }

    /// Lowers a region that computes single elements.
    fn scalar_block(
        &mut self,
        region: &'a Region,
        arguments: &[Type],
        results: &[Type],
    ) -> Result<Block> {
        let first = self.build.program.values.len();
        let (mut block, outer) = self.build.open(arguments, true);
        block.results = self.inline(region, &block.arguments)?;
        self.build.close(outer);
        self.expect("the body's results", &block.results, results)?;
        let values = &self.build.program.values[first..];
        ensure!(values.len() <= MAX_SCALAR_BODY, "its body has over {MAX_SCALAR_BODY} operations");
        for value in
            values.iter().filter(|value| !matches!(value.op, Op::Argument | Op::Constant(_)))
        {
            let simple = value.op.is_elemental() && value.ty.count() == 1;
            ensure!(
                simple,
                "its body may only compute single elements, but has `{}`",
                value.origin
            );
        }
        Ok(block)
    }

    fn operands(&self, operation: &Operation) -> Result<Vec<Id>> {
        let find = |used: &mlkiln_stablehlo::Use| {
            let values = self.scopes.iter().rev().find_map(|scope| scope.get(&*used.name));
            let value = values.and_then(|values| values.get(used.index)).copied();
            value.with_context(|| format!("%{} is not defined", used.name.escape_debug()))
        };
        let operands = operation.operands.iter().map(find).collect::<Result<Vec<_>>>()?;
        if let Some(declared) = &operation.operand_types {
            self.expect("the operands", &operands, declared)?;
        }
        Ok(operands)
    }

    fn operation(&mut self, operation: &'a Operation) -> Result<()> {
        self.lowered += 1;
        ensure!(
            self.lowered <= MAX_OPERATIONS,
            "over {MAX_OPERATIONS} operations with calls inlined"
        );
        let (name, rule) = table::rule(&operation.name).context("it is not supported here")?;
        self.build.origin = name;
        let ids = self.operands(operation)?;
        let mut results =
            rule.apply(self, &Arguments { operation, types: self.types(&ids), ids })?;
        self.expect("the results", &results, &operation.results)?;
        let named: usize = operation.names.iter().map(|(_, count)| count).sum();
        ensure!(
            named == 0 || named == results.len(),
            "{named} names for {} results",
            results.len()
        );
        let scope = self.scopes.last_mut().expect("an operation is in a region");
        for (name, count) in &operation.names {
            let earlier = scope.insert(name, results.drain(..count).collect());
            ensure!(earlier.is_none(), "%{} is defined twice", name.escape_debug());
        }
        Ok(())
    }
}
