//! The model test, with many seeds.

#[test]
fn after_any_of_200_histories_out_equals_a_build_from_an_empty_cache() {
    (0..200).for_each(mlkiln_testkit::history::play);
}
