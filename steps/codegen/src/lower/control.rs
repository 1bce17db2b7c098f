//! Calls, loops and branches.

use anyhow::{Context, Result, bail, ensure};
use mlkiln_stablehlo::{Element, Region, Type};

use super::{Arguments, Lowering};
use crate::program::{Id, Op};

fn call_named<'a>(l: &mut Lowering<'a>, op: &Arguments<'a>, names: &[&str]) -> Result<Vec<Id>> {
    let name = op.operation.attributes.word(names).context("it names no function")?;
    let function =
        l.functions.get(name).with_context(|| format!("there is no @{}", name.escape_debug()))?;
    l.call(function, &op.ids)
}

pub fn call<'a>(l: &mut Lowering<'a>, op: &Arguments<'a>) -> Result<Vec<Id>> {
    call_named(l, op, &["", "callee"])
}

pub fn composite<'a>(l: &mut Lowering<'a>, op: &Arguments<'a>) -> Result<Vec<Id>> {
    call_named(l, op, &["decomposition"])
}

pub fn identity(_: &mut Lowering, op: &Arguments) -> Result<Vec<Id>> {
    Ok(op.ids.clone())
}

pub fn early_return(_: &mut Lowering, _: &Arguments) -> Result<Vec<Id>> {
    bail!("it must be the last operation of its body")
}

pub fn while_loop<'a>(l: &mut Lowering<'a>, op: &Arguments<'a>) -> Result<Vec<Id>> {
    let [condition, body] = op.regions()?;
    let state: Vec<_> = op.ids.iter().map(|&id| l.build.copy(id, false)).collect();
    let (condition, body) = (l.block(condition, &op.types)?, l.block(body, &op.types)?);
    l.expect("the condition's results", &condition.results, &[Type::new(Element::Bool, [])])?;
    l.expect("the body's results", &body.results, &op.types)?;
    Ok(l.build.add_many(op.types.clone(), Op::While(condition, body), &state))
}

fn choose<'a>(
    l: &mut Lowering<'a>,
    op: &Arguments<'a>,
    index: Id,
    regions: &[&'a Region],
) -> Result<Vec<Id>> {
    ensure!(!regions.is_empty(), "it has no branches");
    let mut branches = Vec::new();
    for region in regions {
        let branch = l.block(region, &[])?;
        l.expect("a branch's results", &branch.results, &op.operation.results)?;
        branches.push(branch);
    }
    Ok(l.build.add_many(op.operation.results.clone(), Op::Case(branches), &[index]))
}

pub fn branch<'a>(l: &mut Lowering<'a>, op: &Arguments<'a>) -> Result<Vec<Id>> {
    l.expect("the operands", &op.ids, &[Type::new(Element::Bool, [])])?;
    let [yes, no] = op.regions()?;
    choose(l, op, op.ids[0], &[no, yes])
}

pub fn case<'a>(l: &mut Lowering<'a>, op: &Arguments<'a>) -> Result<Vec<Id>> {
    l.expect("the operands", &op.ids, &[Type::new(Element::I32, [])])?;
    choose(l, op, op.ids[0], &Vec::from_iter(&op.operation.regions))
}
