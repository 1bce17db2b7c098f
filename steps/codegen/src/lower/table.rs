//! Every supported operation, and how it is lowered. docs/c.md lists the same ones.

use anyhow::{Context, Result};

use super::arguments::Arguments;
use super::elementwise::Accepts::{self, Any, Bits, Floats, Integers, Numbers, Signed};
use super::lowering::Lowering;
use super::{checks, contraction, control, convolution, elementwise, indexing, reduction, shape};
use crate::program::ValueId;
use Rule::{Many, Map, One};

/// How an operation is lowered.
#[derive(Clone, Copy)]
enum Rule {
    /// A function of the runtime, its number of operands, and their types.
    Map(&'static str, usize, Accepts),
    /// A function for an operation with one result.
    One(for<'a> fn(&mut Lowering<'a>, &Arguments<'a>) -> Result<ValueId>),
    /// A function for an operation with any number of results.
    Many(for<'a> fn(&mut Lowering<'a>, &Arguments<'a>) -> Result<Vec<ValueId>>),
}

/// Names that start with `@` are targets of `stablehlo.custom_call`.
const OPS: &[(&str, Rule)] = &[
    ("stablehlo.constant", One(shape::constant)),
    ("arith.constant", One(shape::constant)),
    ("chlo.constant", One(shape::constant)),
    ("stablehlo.iota", One(shape::iota)),
    ("stablehlo.add", Map("add", 2, Any)),
    ("stablehlo.subtract", Map("sub", 2, Numbers)),
    ("stablehlo.multiply", Map("mul", 2, Any)),
    ("stablehlo.divide", Map("div", 2, Numbers)),
    ("stablehlo.remainder", Map("rem", 2, Numbers)),
    ("stablehlo.power", Map("pow", 2, Numbers)),
    ("stablehlo.maximum", Map("max", 2, Any)),
    ("stablehlo.minimum", Map("min", 2, Any)),
    ("stablehlo.negate", Map("neg", 1, Numbers)),
    ("stablehlo.abs", Map("abs", 1, Signed)),
    ("stablehlo.sign", Map("sign", 1, Signed)),
    ("stablehlo.and", Map("and", 2, Bits)),
    ("stablehlo.or", Map("or", 2, Bits)),
    ("stablehlo.xor", Map("xor", 2, Bits)),
    ("stablehlo.not", Map("not", 1, Bits)),
    ("stablehlo.shift_left", Map("shl", 2, Integers)),
    ("stablehlo.shift_right_logical", Map("shr", 2, Integers)),
    ("stablehlo.shift_right_arithmetic", Map("sar", 2, Integers)),
    ("stablehlo.popcnt", Map("popcnt", 1, Integers)),
    ("stablehlo.count_leading_zeros", Map("clz", 1, Integers)),
    ("stablehlo.atan2", Map("atan2", 2, Floats)),
    ("stablehlo.cbrt", Map("cbrt", 1, Floats)),
    ("stablehlo.ceil", Map("ceil", 1, Floats)),
    ("stablehlo.floor", Map("floor", 1, Floats)),
    ("stablehlo.round_nearest_afz", Map("round", 1, Floats)),
    ("stablehlo.round_nearest_even", Map("rint", 1, Floats)),
    ("stablehlo.sine", Map("sin", 1, Floats)),
    ("stablehlo.cosine", Map("cos", 1, Floats)),
    ("stablehlo.tan", Map("tan", 1, Floats)),
    ("stablehlo.tanh", Map("tanh", 1, Floats)),
    ("stablehlo.exponential", Map("exp", 1, Floats)),
    ("stablehlo.exponential_minus_one", Map("expm1", 1, Floats)),
    ("stablehlo.log", Map("log", 1, Floats)),
    ("stablehlo.log_plus_one", Map("log1p", 1, Floats)),
    ("stablehlo.logistic", Map("logistic", 1, Floats)),
    ("stablehlo.sqrt", Map("sqrt", 1, Floats)),
    ("stablehlo.rsqrt", Map("rsqrt", 1, Floats)),
    ("chlo.acos", Map("acos", 1, Floats)),
    ("chlo.acosh", Map("acosh", 1, Floats)),
    ("chlo.asin", Map("asin", 1, Floats)),
    ("chlo.asinh", Map("asinh", 1, Floats)),
    ("chlo.atan", Map("atan", 1, Floats)),
    ("chlo.atanh", Map("atanh", 1, Floats)),
    ("chlo.cosh", Map("cosh", 1, Floats)),
    ("chlo.sinh", Map("sinh", 1, Floats)),
    ("chlo.tan", Map("tan", 1, Floats)),
    ("chlo.erf", Map("erf", 1, Floats)),
    ("chlo.erfc", Map("erfc", 1, Floats)),
    ("chlo.erf_inv", Map("erfinv", 1, Floats)),
    ("chlo.lgamma", Map("lgamma", 1, Floats)),
    ("chlo.digamma", Map("digamma", 1, Floats)),
    ("chlo.polygamma", Map("polygamma", 2, Floats)),
    ("chlo.zeta", Map("zeta", 2, Floats)),
    ("chlo.bessel_i1e", Map("i1e", 1, Floats)),
    ("chlo.square", Map("square", 1, Numbers)),
    ("@mhlo.erf", Map("erf", 1, Floats)),
    ("@mhlo.tan", Map("tan", 1, Floats)),
    ("chlo.next_after", One(elementwise::next_after)),
    ("stablehlo.is_finite", One(elementwise::is_finite)),
    ("stablehlo.compare", One(elementwise::compare)),
    ("stablehlo.select", One(elementwise::select)),
    ("stablehlo.clamp", One(elementwise::clamp)),
    ("stablehlo.convert", One(elementwise::convert)),
    ("stablehlo.bitcast_convert", One(elementwise::bitcast)),
    ("stablehlo.reduce_precision", One(elementwise::reduce_precision)),
    ("stablehlo.map", One(elementwise::apply)),
    ("stablehlo.reshape", One(shape::reshape)),
    ("stablehlo.dynamic_reshape", One(shape::reshape)),
    ("stablehlo.transpose", One(shape::transpose)),
    ("stablehlo.broadcast", One(shape::broadcast)),
    ("stablehlo.broadcast_in_dim", One(shape::broadcast_in_dim)),
    ("stablehlo.dynamic_broadcast_in_dim", One(shape::broadcast_in_dim)),
    ("stablehlo.dynamic_iota", One(shape::iota)),
    ("stablehlo.slice", One(shape::slice)),
    ("stablehlo.reverse", One(shape::reverse)),
    ("stablehlo.pad", One(shape::pad)),
    ("stablehlo.concatenate", One(shape::concatenate)),
    ("stablehlo.get_dimension_size", One(shape::dimension_size)),
    ("stablehlo.dynamic_slice", One(indexing::dynamic_slice)),
    ("stablehlo.dynamic_update_slice", One(indexing::dynamic_update)),
    ("stablehlo.gather", One(indexing::gather)),
    ("stablehlo.scatter", Many(indexing::scatter)),
    ("stablehlo.sort", Many(indexing::sort)),
    ("chlo.top_k", Many(indexing::top_k)),
    ("@mhlo.topk", Many(indexing::top_k)),
    ("stablehlo.dot", One(contraction::dot)),
    ("stablehlo.dot_general", One(contraction::dot_general)),
    ("stablehlo.convolution", One(convolution::convolution)),
    ("stablehlo.reduce", Many(reduction::reduce)),
    ("stablehlo.reduce_window", Many(reduction::reduce_window)),
    ("stablehlo.select_and_scatter", One(reduction::select_and_scatter)),
    ("stablehlo.batch_norm_inference", One(reduction::batch_norm_inference)),
    ("stablehlo.batch_norm_training", Many(reduction::batch_norm_training)),
    ("stablehlo.while", Many(control::while_loop)),
    ("stablehlo.if", Many(control::branch)),
    ("stablehlo.case", Many(control::case)),
    ("func.call", Many(control::call)),
    ("stablehlo.composite", Many(control::composite)),
    ("stablehlo.optimization_barrier", Many(control::identity)),
    ("@Sharding", Many(control::identity)),
    ("func.return", Many(control::early_return)),
    ("stablehlo.return", Many(control::early_return)),
    ("@check.expect_eq", Many(checks::equal)),
    ("@check.expect_close", Many(checks::close)),
    ("@check.expect_almost_eq", Many(checks::almost_equal)),
    ("check.expect_eq", Many(checks::equal)),
    ("check.expect_eq_const", Many(checks::equal)),
    ("check.expect_close", Many(checks::close)),
    ("check.expect_almost_eq", Many(checks::almost_equal)),
    ("check.expect_almost_eq_const", Many(checks::almost_equal)),
];

/// Lowers `op` by the rule for its name, and gives its results.
pub fn apply_rule<'a>(lowering: &mut Lowering<'a>, op: &Arguments<'a>) -> Result<Vec<ValueId>> {
    let (name, rule) = rule(&op.operation.name).context("it is not supported here")?;
    lowering.build.origin = name;
    match rule {
        Map(name, count, accepts) => {
            Ok(vec![elementwise::map(lowering, op, name, count, accepts)?])
        }
        One(lower) => Ok(vec![lower(lowering, op)?]),
        Many(lower) => lower(lowering, op),
    }
}

fn rule(name: &str) -> Option<(&'static str, Rule)> {
    OPS.iter().copied().find(|(known, _)| *known == name)
}

pub fn is_supported(name: &str) -> bool {
    rule(name).is_some()
}

/// The names of all supported operations. One with an `@` is a target of `stablehlo.custom_call`.
pub fn supported_ops() -> impl Iterator<Item = &'static str> {
    OPS.iter().map(|(name, _)| *name)
}
