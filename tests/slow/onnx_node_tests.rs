//! All of ONNX's own node tests, through generated C.

use mlkiln_testkit::onnx;

#[test]
fn nine_in_ten_common_ops_pass_and_none_is_wrong() {
    onnx::check_node_tests(1);
}
