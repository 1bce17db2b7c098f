//! A few seeds of the model test. The slow suite plays 200.

#[test]
fn after_any_history_out_equals_a_build_from_an_empty_cache() {
    (0..5).for_each(mlkiln_testkit::history::play);
}
