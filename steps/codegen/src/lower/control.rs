//! Calls, loops and branches.

use anyhow::{Context, Result, bail, ensure};
use mlkiln_stablehlo::{Element, Region, Type};

use super::arguments::Arguments;
use super::lowering::Lowering;
use crate::program::{Op, ValueId};

fn call_named<'a>(
    lowering: &mut Lowering<'a>,
    op: &Arguments<'a>,
    names: &[&str],
) -> Result<Vec<ValueId>> {
    let name = op.operation.attributes.word(names).context("it names no function")?;
    let function = lowering
        .functions
        .get(name)
        .with_context(|| format!("there is no @{}", name.escape_debug()))?;
    lowering.call(function, &op.ids)
}

pub fn call<'a>(lowering: &mut Lowering<'a>, op: &Arguments<'a>) -> Result<Vec<ValueId>> {
    call_named(lowering, op, &["", "callee"])
}

pub fn composite<'a>(lowering: &mut Lowering<'a>, op: &Arguments<'a>) -> Result<Vec<ValueId>> {
    call_named(lowering, op, &["decomposition"])
}

pub fn identity(_: &mut Lowering, op: &Arguments) -> Result<Vec<ValueId>> {
    Ok(op.ids.clone())
}

pub fn early_return(_: &mut Lowering, _: &Arguments) -> Result<Vec<ValueId>> {
    bail!("it must be the last operation of its body")
}

pub fn while_loop<'a>(lowering: &mut Lowering<'a>, op: &Arguments<'a>) -> Result<Vec<ValueId>> {
    let [condition, body] = op.regions()?;
    let state: Vec<_> = op.ids.iter().map(|&id| lowering.build.copy(id, false)).collect();
    let condition = lowering.block(condition, &op.types)?;
    let body = lowering.block(body, &op.types)?;
    lowering.expect(
        "the condition's results",
        &condition.results,
        &[Type::new(Element::Bool, [])],
    )?;
    lowering.expect("the body's results", &body.results, &op.types)?;
    Ok(lowering.build.add_many(op.types.clone(), Op::While(condition, body), &state))
}

fn choose<'a>(
    lowering: &mut Lowering<'a>,
    op: &Arguments<'a>,
    index: ValueId,
    regions: &[&'a Region],
) -> Result<Vec<ValueId>> {
    ensure!(!regions.is_empty(), "it has no branches");
    let mut branches = Vec::new();
    for region in regions {
        let branch = lowering.block(region, &[])?;
        lowering.expect("a branch's results", &branch.results, &op.operation.results)?;
        branches.push(branch);
    }
    Ok(lowering.build.add_many(op.operation.results.clone(), Op::Case(branches), &[index]))
}

pub fn branch<'a>(lowering: &mut Lowering<'a>, op: &Arguments<'a>) -> Result<Vec<ValueId>> {
    lowering.expect("the operands", &op.ids, &[Type::new(Element::Bool, [])])?;
    let [yes, no] = op.regions()?;
    choose(lowering, op, op.ids[0], &[no, yes])
}

pub fn case<'a>(lowering: &mut Lowering<'a>, op: &Arguments<'a>) -> Result<Vec<ValueId>> {
    lowering.expect("the operands", &op.ids, &[Type::new(Element::I32, [])])?;
    choose(lowering, op, op.ids[0], &Vec::from_iter(&op.operation.regions))
}
