//! The `check.*` operations of StableHLO's own tests. In each, a NaN matches a NaN.

use anyhow::{Context, Result, ensure};
use mlkiln_stablehlo::{Element, Number, Type};

use super::arguments::Arguments;
use super::elementwise::bits;
use super::lowering::Lowering;
use super::reduction::combine;
use super::shape;
use crate::program::{Builder, Op, ValueId};

/// Adds a check that elements are equal, or are finite floats that `near` accepts.
fn check(
    lowering: &mut Lowering,
    op: &Arguments,
    near: impl Fn(&mut Builder, [ValueId; 2]) -> Option<ValueId>,
) -> Result<Vec<ValueId>> {
    let pair = match op.operation.name.ends_with("_const") {
        true => [op.operands::<1>()?[0], shape::constant(lowering, op)?],
        false => op.operands()?,
    };
    let build = &mut lowering.build;
    ensure!(build.ty(pair[0]) == build.ty(pair[1]), "the two values must have one type");
    let mut passes = build.predicate("eq", &pair);
    if build.element(pair[0]).is_float() {
        let nans = pair.map(|id| build.predicate("ne", &[id, id]));
        let both_nan = build.call("and", &nans);
        passes = build.call("or", &[passes, both_nan]);
        if let Some(near) = near(build, pair) {
            let finite = pair.map(|id| build.predicate("finite", &[id]));
            let near = finite.into_iter().fold(near, |all, next| build.call("and", &[all, next]));
            passes = build.call("or", &[passes, near]);
        }
    }
    let all = combine(build, "and", 1, passes, 0);
    let name = op.operation.name.trim_start_matches('@');
    let line = op.operation.position.line;
    build.program.checks.push(format!("{name} on line {line}"));
    Ok(build.add_many(Vec::new(), Op::Check(build.program.checks.len()), &[all]))
}

pub fn equal(lowering: &mut Lowering, op: &Arguments) -> Result<Vec<ValueId>> {
    check(lowering, op, |_, _| None)
}

/// Whether the check is written as a custom call, whose default tolerances are wider.
fn is_custom_call(op: &Arguments) -> bool {
    op.operation.name.starts_with('@')
}

pub fn close(lowering: &mut Lowering, op: &Arguments) -> Result<Vec<ValueId>> {
    let default = if is_custom_call(op) { 3 } else { 1 };
    let most = op.attributes().size(&["max_ulp_difference"], Some(default))?;
    ensure!(
        op.attributes().size(&["min_ulp_difference"], Some(0))? == 0,
        "a least difference is not supported"
    );
    check(lowering, op, |build, pair| {
        let [got, expected] = pair.map(|id| bits(build, id));
        let most =
            build.filled(&Type::new(Element::U32, build.shape(got)), Number::Integer(most as i128));
        Some(build.predicate("ulps", &[got, expected, most]))
    })
}

pub fn almost_equal(lowering: &mut Lowering, op: &Arguments) -> Result<Vec<ValueId>> {
    let default = if is_custom_call(op) { 1e-3 } else { 1e-4 };
    let tolerance = match op.operation.attributes.get(&["tolerance"]) {
        Some(_) => op.attributes().float(&["tolerance"]).context("`tolerance` must be a number")?,
        None => default,
    };
    check(lowering, op, |build, pair| {
        let pair = pair.map(|id| build.convert(id, build.element(id).max(Element::F32)));
        let difference = build.call("sub", &pair);
        let distance = build.call("abs", &[difference]);
        let tolerance = build.filled_like(difference, tolerance);
        Some(build.predicate("le", &[distance, tolerance]))
    })
}
