//! A sample of ONNX's own node tests. The slow suite runs them all.

use mlkiln_testkit::onnx;

#[test]
fn every_conv_and_a_sample_of_the_others_pass_and_none_is_wrong() {
    onnx::check_node_tests(12);
}
