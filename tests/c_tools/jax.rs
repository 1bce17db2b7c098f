//! What JAX exports gives JAX's values, to 1e-4.

use crate::exports::{assert_checks_pass, exported};

const WARNINGS: &str = "'-Wall', '-Wextra', '-Werror'";

#[test]
fn an_mlp_a_cnn_and_a_transformer_block_match_jax() {
    let keys = format!("flags = [{WARNINGS}]\nmatrix.profile = ['host', 'portable']");
    assert_checks_pass(&exported(&["mlp", "cnn", "transformer"], &keys), 6);
}

#[test]
fn functions_match_jax_from_zero_to_infinity_in_every_profile() {
    let keys = format!("flags = [{WARNINGS}]\nmatrix.profile = ['host', 'coral']");
    assert_checks_pass(&exported(&["functions", "more_functions"], &keys), 4);
}

#[test]
fn a_gradient_a_scan_and_a_sampler_match_jax() {
    let keys = format!("flags = [{WARNINGS}]");
    assert_checks_pass(&exported(&["gradient", "recurrent", "sampler"], &keys), 3);
}

/// Each program has 100 ops, and `MLKILN_FUZZ_CASES` says how many ops there are in all.
#[test]
fn random_programs_match_jax_in_every_profile() {
    let ops = std::env::var("MLKILN_FUZZ_CASES").map_or(200, |ops| ops.parse().unwrap());
    let names: Vec<_> =
        (0..usize::div_ceil(ops, 100)).map(|seed| format!("random{seed}")).collect();
    let sanitizers = "'-O0', '-fsanitize=address,undefined', '-fno-sanitize-recover=all'";
    let keys = format!(
        "flags = [{WARNINGS}]
        variant.portable = {{ profile = 'portable', flags = [{WARNINGS}, {sanitizers}] }}
        variant.coral = {{ profile = 'coral', memory = 'large' }}"
    );
    assert_checks_pass(&exported(&names, &keys), 3 * names.len());
}
