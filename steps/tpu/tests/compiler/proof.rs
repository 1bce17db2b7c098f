//! A template is used only if the packer has reproduced the compiler's weights for it.

use mlkiln_tpu::{Chip, DType, Quantize, Weight};

use crate::modules::{Module, Role, WIDTH, deploy, layer, noise};
use crate::rig::Rig;

fn block(number: usize, seed: u64) -> Module {
    layer(number, 4, deploy(Chip::Bm1684x, Quantize::W4Bf16), noise(seed))
}

/// Fails unless `module` goes to the compiler, with a note that holds `reason`.
fn assert_compiled(rig: &Rig, module: &Module, reason: &str) {
    let built = rig.build(&[module], true);
    let piece = built.piece(&module.name);
    assert!(
        piece.method == Some("compiled") && piece.notes.concat().contains(reason),
        "{:?}",
        piece.notes
    );
    assert_eq!(built.bmodel(&module.name), rig.bmodel(module, false));
}

#[test]
fn one_compile_serves_every_layer_and_every_checkpoint_of_a_shape() {
    let rig = Rig::new();
    assert_eq!(rig.build(&[&block(0, 1), &block(1, 2), &block(12, 3)], true).compiles(), 1);
    let tuned = block(7, 4);
    let built = rig.build(&[&tuned], true);
    assert_eq!((built.compiles(), built.piece("block_7").method), (0, Some("linked")));
    assert_eq!(built.bmodel("block_7"), rig.bmodel(&tuned, false));
}

#[test]
fn a_template_keeps_no_probe_weights() {
    let built = Rig::new().build(&[&block(0, 1)], true);
    let weights = built.visit("t/block_0:weights").record.as_ref().unwrap();
    let weights: u64 = weights.sections().map(|blob| blob.size).sum();
    let template = built.visit("t/block_0:template").record.as_ref().unwrap();
    let kept = template.outputs[mlkiln_tpu::BMODEL].size();
    assert_eq!(kept + weights, built.bmodel("block_0").size());
}

#[test]
fn a_compiler_that_quantises_in_another_way_is_not_linked_for() {
    let mut rig = Rig::new();
    rig.wrap_compiler(r#"exec "$REAL" "${@/q_symmetric=false/q_symmetric=true}""#);
    assert_compiled(&rig, &block(1, 1), "in a form that the packer does not know");
}

#[test]
fn one_stray_byte_between_the_weights_refutes_a_template() {
    let mut rig = Rig::new();
    // After a page of tables and the kernel module comes a bias, whose page ends in padding.
    rig.wrap_compiler(
        r#""$REAL" "$@" || exit
           pages=$((($(stat -c %s "$TPUC_ROOT/lib/libbm1684x_kernel_module.so") + 4095) / 4096 + 2))
           [ ! -e piece.bmodel ] || printf x | dd of=piece.bmodel bs=1 seek=$((pages * 4096 - 1)) conv=notrunc"#,
    );
    assert_compiled(&rig, &block(1, 1), "the packer does not");
}

#[test]
fn an_unknown_version_links_by_the_same_proof_but_compiles_constant_tensors() {
    let rig = Rig { version: "9.9", ..Rig::new() };
    assert_eq!(rig.build(&[&block(1, 1)], true).piece("block_1").method, Some("linked"));
    let mut random = noise(2);
    let ones =
        |role, count| if role == Role::Gain { vec![1.0; count] } else { random(role, count) };
    assert_compiled(&rig, &layer(2, 4, block(0, 0).deploy, ones), "is constant");
}

#[test]
fn a_weight_whose_values_may_be_folded_is_never_probed() {
    let scaled = |name: &str, factor: f32| {
        let mut module = block(3, 1);
        let state = format!("tensor<1x4x{WIDTH}xf32>");
        let vector = format!("tensor<1x1x{WIDTH}xf32>");
        let tail = format!(
            "%factor = \"top.Weight\"() : () -> {vector} loc(\"{name}\")\n\
             %scaled = \"top.Mul\"(%x2, %factor) : ({state}, {vector}) -> {state} loc(\"scaled\")\nreturn %scaled"
        );
        module.text = module.text.replace("return %x2", &tail);
        module.weights.push(Weight::bytes(name, DType::F32, factor.to_le_bytes().repeat(WIDTH)));
        module
    };
    let rig = Rig::new();
    assert_compiled(&rig, &scaled("model.layers.3.factor", 1.0), "a weight of top.Mul");
    // One that all layers share is part of the shape instead.
    for factor in [1.0, 2.0] {
        let built = rig.build(&[&scaled("factor", factor)], true);
        assert_eq!((built.compiles(), built.piece("block_3").method), (1, Some("linked")));
        assert_eq!(built.bmodel("block_3"), rig.bmodel(&scaled("factor", factor), false));
    }
}
