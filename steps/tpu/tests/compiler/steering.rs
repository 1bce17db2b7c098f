//! The search for weights that steer the compiler: whatever the values, a piece that is linked is
//! byte for byte the piece that is compiled. `MLKILN_TEST_CASES=100` searches further.

use fastrand::Rng;
use mlkiln_tpu::{Chip, Deploy, Quantize};

use crate::modules::{Module, Role, WIDTH, deploy, layer, noise};
use crate::rig::Rig;

const CASES_PER_SETTING: u64 = 4;

/// Values of one odd kind. Those from `TAME_KINDS` on often need the compiler.
fn odd_values(random: &mut Rng, kind: usize, count: usize) -> Vec<f32> {
    let constant = random.f32() * 8.0 - 4.0;
    let magnitude = 2f32.powi(random.i32(-140..12));
    let mut value = |_| match kind {
        0 => random.f32() - 0.5,
        1 => 0.0,
        2 => -0.0,
        3 => -constant.abs(),
        4 => f32::from_bits(random.u32(..) & 0x807F_FFFF),
        5 => (random.f32() - 0.5) * magnitude,
        6 => (random.f32() - 0.5) * 2f32.powi(random.i32(-150..16)),
        7 => random.i32(-255..=255) as f32 / 2.0,
        8 => random.i32(-15..=15) as f32 / 2.0,
        9 => -random.f32(),
        10 => f32::from(u8::from(random.u8(..) == 0)) * (random.f32() - 0.5),
        11 => f32::from_bits(random.u32(..) & 0xBFFF_8000),
        12 => 1.0,
        13 => random.f32(),
        14 => f32::from(random.bool()),
        15 => constant * 1000.0,
        _ => (random.f32() - 0.5) * 2f32.powi(random.i32(0..127)),
    };
    (0..count).map(&mut value).collect()
}
const TAME_KINDS: usize = 12;
const KINDS: usize = 17;

/// A layer whose tensors are each of one odd kind, or of one for each row, or equal to another.
fn odd_layer(seed: u64, deploy: &Deploy) -> Module {
    let mut random = Rng::with_seed(seed);
    let kinds = if seed % 4 == 3 { KINDS } else { TAME_KINDS };
    let mut earlier: Vec<Vec<f32>> = Vec::new();
    layer(seed as usize, 4, deploy.clone(), |role, count| {
        let twin = earlier.iter().rfind(|values| values.len() == count).cloned();
        let rows = if random.bool() { 1 } else { count / WIDTH };
        let kinds = if role == Role::Matrix { kinds } else { kinds.max(15) };
        let values = twin.filter(|_| random.u8(..4) == 0).unwrap_or_else(|| {
            let row = |_| {
                let kind = random.usize(..kinds);
                odd_values(&mut random, kind, count / rows)
            };
            (0..rows).flat_map(row).collect()
        });
        earlier.push(values.clone());
        values
    })
}

#[test]
fn linked_equals_compiled_whatever_the_values() {
    use {Chip::*, Quantize::*};
    let settings = [
        (Bm1684x, W4Bf16, 64, false),
        (Bm1684x, W4F16, 32, true),
        (Bm1684x, W8Bf16, 0, false),
        (Bm1684x, W4F16, 0, false),
        (Bm1688, W8F16, 128, false),
        (Cv186x, W8Bf16, 256, true),
        (Bm1684x2, W4Bf16, 64, true),
        (Bm1684x2, W8F16, 64, false),
        (Bm1688, Bf16, 0, false),
        (Bm1690, F16, 0, false),
    ];
    let cases = std::env::var("MLKILN_TEST_CASES")
        .map_or(CASES_PER_SETTING, |cases| cases.parse().unwrap());
    for ((chip, quantize, q_group_size, q_symmetric), index) in settings.into_iter().zip(0..) {
        let rig = Rig::new();
        let deploy = Deploy { q_group_size, q_symmetric, ..deploy(chip, quantize) };
        let modules: Vec<_> =
            (0..cases).map(|case| odd_layer(1000 * index + case, &deploy)).collect();
        let [linked, compiled] =
            [true, false].map(|link| rig.build(&modules.iter().collect::<Vec<_>>(), link));
        for Module { name, .. } in &modules {
            assert!(linked.bmodel(name) == compiled.bmodel(name), "{name} differs with {deploy:?}");
        }
        let count = linked.0.iter().filter(|visit| visit.method == Some("linked")).count() as u64;
        assert!(count * 2 >= cases, "only {count} of {cases} were linked with {deploy:?}");
    }
}

fn with_matrix(quantize: Quantize, mut value: impl FnMut(usize, f32) -> f32) -> Module {
    let mut random = noise(1);
    layer(5, 4, deploy(Chip::Bm1684x, quantize), |role, count| {
        let values = random(role, count).into_iter().enumerate();
        values.map(|(at, old)| if role == Role::Matrix { value(at, old) } else { old }).collect()
    })
}

#[test]
fn weights_that_steer_the_compiler_go_to_it_and_the_build_says_why() {
    let rig = Rig::new();
    let cases = [
        (
            with_matrix(Quantize::W4Bf16, |_, old| old.abs() + 0.1),
            "has positive values and no negative one",
        ),
        (
            with_matrix(Quantize::W4Bf16, |_, old| old.max(0.0)),
            "has positive values and no negative one",
        ),
        (
            with_matrix(Quantize::W4Bf16, |at, old| if at < 64 { -3000.0 } else { old }),
            "too large for its spread",
        ),
        (with_matrix(Quantize::F16, |at, old| if at == 9 { 1e6 } else { old }), "beyond 65504"),
    ];
    for (module, reason) in cases {
        let built = rig.build(&[&module], true);
        let note = built.piece("block_5").notes.concat();
        assert!(note.contains("model.layers.5.matrix") && note.contains(reason), "{note}");
        assert_eq!(built.bmodel("block_5"), rig.bmodel(&module, false));
    }
}

#[test]
fn nan_and_infinity_are_reported_with_the_tensors_name_whether_linked_or_not() {
    let rig = Rig::new();
    for (bad, what) in [(f32::NAN, "NaN"), (f32::NEG_INFINITY, "infinite")] {
        let module = with_matrix(Quantize::W4Bf16, |at, old| if at == 777 { bad } else { old });
        for link in [true, false] {
            let errors = rig.build(&[&module], link).errors();
            assert!(
                errors.contains(&format!("tensor model.layers.5.matrix0 holds {what}")),
                "{errors}"
            );
        }
    }
}
