//! Every bridged family in its published layout, against transformers.

use mlkiln_testkit::published::Published;

/// `MLKILN_TEST_FAMILIES` may name some cases of tests/published/cases.toml, with spaces between.
#[test]
fn each_case_gives_the_numbers_of_transformers_or_is_refused_by_name() {
    let chosen = std::env::var("MLKILN_TEST_FAMILIES").unwrap_or_default();
    let cases = Published::write(&chosen.split_whitespace().collect::<Vec<_>>());
    cases.build();
    cases.emulate();
}
