//! A template that was compiled without its large weights is the one that the real weights give.
//! `tests/slow/weightless.rs` holds the same for whole models, in every mode.

use mlkiln_tpu::{Chip, DType, Deploy, Quantize, Weight};

use crate::modules::{Module, Role, deploy, module, noise};
use crate::rig::{Built, Rig};

const CHIPS: [(Chip, u32); 5] = [
    (Chip::Bm1684x, 1),
    (Chip::Bm1688, 2),
    (Chip::Cv186x, 1),
    (Chip::Bm1684x2, 4),
    (Chip::Bm1690, 8),
];
const WIDTH: usize = 512;

/// The ways in which front ends use a table of all tokens.
#[derive(Clone, Copy, Debug)]
enum Table {
    LookedUp,
    LeftFactor,
    RightFactor,
}

fn weight(name: &str, count: usize) -> Weight {
    let values = noise(count as u64 + name.len() as u64)(Role::Matrix, count);
    let bytes: Vec<u8> = values.into_iter().flat_map(f32::to_le_bytes).collect();
    Weight::bytes(name, DType::F32, bytes)
}

/// A piece with one table of so many `tokens`.
fn table(usage: Table, tokens: usize, deploy: Deploy) -> Module {
    let rows = format!("{tokens}x{WIDTH}xf32");
    let state = format!("1x{WIDTH}xf32");
    let (argument, table, operation, result) = match usage {
        Table::LookedUp => (
            "1x4xsi32".to_owned(),
            rows.clone(),
            format!("Gather\"(%w, %x) {{axis = 0 : si32}} : (tensor<{rows}>, tensor<1x4xf32>)"),
            format!("1x4x{WIDTH}xf32"),
        ),
        Table::LeftFactor => (
            state.clone(),
            rows.clone(),
            format!(
                "MatMul\"(%w, %x, %none) {{right_transpose = true}} : (tensor<{rows}>, tensor<{state}>, none)"
            ),
            format!("{tokens}x1xf32"),
        ),
        Table::RightFactor => (
            state.clone(),
            format!("{WIDTH}x{tokens}xf32"),
            format!(
                "MatMul\"(%x, %w, %none) : (tensor<{state}>, tensor<{WIDTH}x{tokens}xf32>, none)"
            ),
            format!("1x{tokens}xf32"),
        ),
    };
    let input = argument.replace("si32", "f32");
    let body = format!(
        "%none = \"top.None\"() : () -> none loc(unknown)\n\
         %x = \"top.Input\"(%arg0) : (tensor<{argument}>) -> tensor<{input}> loc(\"x\")\n\
         %w = \"top.Weight\"() : () -> tensor<{table}> loc(\"head.weight\")\n\
         %y = \"top.{operation} -> tensor<{result}> loc(\"head\")\nreturn %y : tensor<{result}>"
    );
    let signature = format!("(%arg0: tensor<{argument}> loc(unknown)) -> tensor<{result}>");
    let weights = vec![weight("head.weight", tokens * WIDTH)];
    Module { name: "piece".into(), text: module("piece", &signature, &body), weights, deploy }
}

/// Three linears with biases. Two have 4.2 million elements together, and one is too short to be cut.
fn mlp(deploy: Deploy) -> Module {
    linears(deploy, |step| step.to_string())
}

/// The linears of [`mlp`] as the layers of a tower.
fn tower(deploy: Deploy) -> Module {
    linears(deploy, |step| format!(".{step}.weight"))
}

/// `ending` gives the end of the names of each step's weights.
fn linears(deploy: Deploy, ending: fn(usize) -> String) -> Module {
    let widths = [128, 1024, 2048, 1024];
    let state = |step: usize| format!("tensor<1x4x{}xf32>", widths[step]);
    let mut body = format!("%x0 = \"top.Input\"(%arg0) : ({0}) -> {0} loc(\"x0\")\n", state(0));
    let mut weights = Vec::new();
    for (step, next) in [(0, 1), (1, 2), (2, 3)] {
        let end = ending(step);
        let matrix = format!("tensor<{}x{}xf32>", widths[step], widths[next]);
        let bias = format!("tensor<1x1x{}xf32>", widths[next]);
        body += &format!(
            "%w{step} = \"top.Weight\"() : () -> {matrix} loc(\"matrix{end}\")\n\
             %b{step} = \"top.Weight\"() : () -> {bias} loc(\"bias{end}\")\n\
             %x{next} = \"top.MatMul\"(%x{step}, %w{step}, %b{step}) : ({}, {matrix}, {bias}) -> {} loc(\"x{next}\")\n",
            state(step),
            state(next)
        );
        weights.push(weight(&format!("matrix{end}"), widths[step] * widths[next]));
        weights.push(weight(&format!("bias{end}"), widths[next]));
    }
    let signature = format!("(%arg0: {} loc(unknown)) -> {}", state(0), state(3));
    let text = module("piece", &signature, &format!("{body}return %x3 : {}", state(3)));
    Module { name: "piece".into(), text, weights, deploy }
}

/// Fails unless `module` is linked to its compiled bmodel. Gives the build that linked it.
fn assert_linked_as_compiled(rig: &Rig, module: &Module) -> Built {
    let built = rig.build(&[module], true);
    let piece = built.piece("piece");
    assert_eq!(piece.method, Some("linked"), "{:?} {}", piece.notes, built.errors());
    assert_eq!(built.bmodel("piece"), rig.bmodel(module, false), "{:?}", module.deploy);
    built
}

/// What the compiler was given of the weights, and the template's notes.
fn given(built: &Built) -> (String, String) {
    let template = built.visit("t/piece:template");
    let facts = &template.record.as_ref().unwrap().facts;
    (facts["proven"]["given"].as_str().unwrap().to_owned(), template.notes.concat())
}

#[test]
fn a_table_is_left_out_on_every_chip() {
    for (turn, (chip, num_core)) in CHIPS.into_iter().enumerate() {
        let rig = Rig::new();
        // Whole models in the slow suite have both of the first two on every chip.
        let usages = [[Table::LookedUp, Table::LeftFactor][turn % 2], Table::RightFactor];
        let modes = [Quantize::Bf16, Quantize::F16].into_iter().cycle().skip(turn);
        for (usage, mode) in usages.into_iter().zip(modes) {
            // The number is odd, so the table does not end with a page.
            let module = table(usage, 8219, Deploy { num_core, ..deploy(chip, mode) });
            let built = assert_linked_as_compiled(&rig, &module);
            assert_eq!(given(&built), ("stub".into(), String::new()), "{chip} {usage:?}");
        }
    }
}

#[test]
fn a_quantised_table_is_left_out_unless_the_compiler_divides_it() {
    let modes = [Quantize::W4Bf16, Quantize::W8F16].into_iter().cycle();
    for ((chip, num_core), mode) in CHIPS.into_iter().zip(modes) {
        let module = table(Table::RightFactor, 8192, Deploy { num_core, ..deploy(chip, mode) });
        let (given, notes) = given(&assert_linked_as_compiled(&Rig::new(), &module));
        assert!(given == "stub" || (given == "lowered" && num_core > 1), "{chip}: {notes}");
    }
}

#[test]
fn matrices_are_lowered_by_the_packer_on_every_chip() {
    use Quantize::*;
    let modes = [(W8Bf16, 0, false), (W4F16, 128, true), (Bf16, 0, false), (W4Bf16, 64, false)];
    for ((chip, num_core), (mode, q_group_size, q_symmetric)) in
        CHIPS.into_iter().zip(modes.into_iter().cycle())
    {
        let module = mlp(Deploy { num_core, q_group_size, q_symmetric, ..deploy(chip, mode) });
        let built = assert_linked_as_compiled(&Rig::new(), &module);
        assert_eq!(given(&built), ("lowered".into(), String::new()), "{chip} {mode}");
    }
}

#[test]
fn the_matrices_of_a_tower_are_left_out() {
    for (chip, num_core, dynamic) in [(Chip::Bm1688, 2, false), (Chip::Bm1684x, 1, true)] {
        let module = tower(Deploy { num_core, dynamic, ..deploy(chip, Quantize::Bf16) });
        let built = assert_linked_as_compiled(&Rig::new(), &module);
        assert_eq!(given(&built), ("stub".into(), String::new()), "{chip}");
    }
}

fn embedding() -> Module {
    table(Table::LookedUp, 8192, deploy(Chip::Bm1684x, Quantize::Bf16))
}

#[test]
fn the_table_of_a_dynamic_net_is_left_out() {
    let mut module = embedding();
    module.deploy.dynamic = true;
    assert_eq!(given(&assert_linked_as_compiled(&Rig::new(), &module)).0, "stub");
}

#[test]
fn an_unknown_version_gets_all_weights_and_the_build_says_so() {
    let rig = Rig { version: "9.9", ..Rig::new() };
    let (given, notes) = given(&assert_linked_as_compiled(&rig, &embedding()));
    assert!(
        given == "floats" && notes.contains("version of the compiler is not tested"),
        "{notes}"
    );
}

#[test]
fn a_compiler_that_refuses_the_miniature_gets_all_weights_and_the_build_says_so() {
    let mut rig = Rig::new();
    rig.wrap_compiler(r#"! grep -qs 'tensor<128x' top.mlir && exec "$REAL" "$@""#);
    let (given, notes) = given(&assert_linked_as_compiled(&rig, &embedding()));
    assert!(given == "floats" && notes.contains("exited with status 1"), "{notes}");
}

#[test]
fn a_compiler_that_lowers_in_another_way_is_not_linked_for() {
    let mut rig = Rig::new();
    rig.wrap_compiler(r#"exec "$REAL" "${@/q_symmetric=false/q_symmetric=true}""#);
    let built = rig.build(&[&mlp(deploy(Chip::Bm1684x, Quantize::W4Bf16))], true);
    let piece = built.piece("piece");
    assert_eq!(piece.method, Some("compiled"), "{}", built.errors());
    assert!(piece.notes.concat().contains("a form that the packer does not know"));
}
