//! The walk over functions and regions, which resolves names and checks each operation's types.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use mlkiln_stablehlo::{
    Diagnostic, Diagnostics, Function, MAX_NESTING, MAX_OPERATIONS, Module, Operation, Position,
    Region, Type,
};

use super::arguments::{Arguments, listed};
use crate::program::{Block, Builder, Op, ValueId};

/// The most values in the body of a reduction, a scatter or a sort.
const MAX_SCALAR_BODY: usize = 4096;

/// Lowers one operation by the rule for its name. The rules call back into [`Lowering`] for their
/// regions and callees, so it is given them as this function.
pub type ApplyRule<'a> = fn(&mut Lowering<'a>, &Arguments<'a>) -> Result<Vec<ValueId>>;

/// The state of the walk over a module.
pub struct Lowering<'a> {
    pub module: &'a Module,
    pub functions: HashMap<&'a str, &'a Function>,
    pub build: Builder,
    apply_rule: ApplyRule<'a>,
    /// The names in sight, the innermost region's last.
    scopes: Vec<HashMap<&'a str, Vec<ValueId>>>,
    /// How many regions and calls are open.
    depth: usize,
    /// How many operations have been lowered, with calls inlined.
    lowered: usize,
}

/// Gives `error` a place, unless an inner operation has.
pub fn placed(error: anyhow::Error, position: Position, name: &str) -> anyhow::Error {
    match error.is::<Diagnostics>() {
        true => error,
        false => Diagnostics::from(Diagnostic::new(position, format!("{name}: {error:#}"))).into(),
    }
}

impl<'a> Lowering<'a> {
    pub fn new(module: &'a Module, build: Builder, apply_rule: ApplyRule<'a>) -> Self {
        let functions =
            module.functions.iter().map(|function| (&*function.name, function)).collect();
        Self { module, functions, build, apply_rule, scopes: Vec::new(), depth: 0, lowered: 0 }
    }

    pub fn types(&self, ids: &[ValueId]) -> Vec<Type> {
        ids.iter().map(|&id| self.build.ty(id).clone()).collect()
    }

    /// Checks that `ids`, which a message calls `what`, have these `types`.
    pub fn expect(&self, what: &str, ids: &[ValueId], types: &[Type]) -> Result<()> {
        let found = self.types(ids);
        ensure!(found == types, "{what} are {}, not {}", listed(&found), listed(types));
        Ok(())
    }

    /// Inlines `function`, and gives its results.
    pub fn call(&mut self, function: &'a Function, arguments: &[ValueId]) -> Result<Vec<ValueId>> {
        let callers = std::mem::take(&mut self.scopes);
        let results = self.inline(&function.body, arguments)?;
        self.scopes = callers;
        if let Some(declared) = &function.results {
            self.expect("the function's results", &results, declared)?;
        }
        Ok(results)
    }

    /// Lowers a region into the current block.
    fn inline(&mut self, region: &'a Region, arguments: &[ValueId]) -> Result<Vec<ValueId>> {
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
    pub fn block(&mut self, region: &'a Region, arguments: &[Type]) -> Result<Block> {
        let (mut block, outer) = self.build.open(arguments, false);
        let results = self.inline(region, &block.arguments)?;
        block.results = results.into_iter().map(|id| self.build.copy(id, true)).collect();
        self.build.close(outer);
        Ok(block)
    }

    /// Lowers a region that computes single elements.
    pub fn scalar_block(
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

    fn operands(&self, operation: &Operation) -> Result<Vec<ValueId>> {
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
        let ids = self.operands(operation)?;
        let mut results =
            (self.apply_rule)(self, &Arguments { operation, types: self.types(&ids), ids })?;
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
