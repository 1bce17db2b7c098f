//! Our combine against `model_tool --combine`.

use mlkiln_tpu::{BMODEL, Bmodel, Chip, CombineInput, Deploy, Quantize};

use crate::modules::{Module, deploy, layer, noise};
use crate::rig::{Built, Rig, add};

fn combine(rig: &Rig, modules: &[(Module, bool)]) -> Built {
    rig.build_with(|graph, compiler| {
        let part = |(module, counts): &(Module, bool)| CombineInput {
            name: module.name.clone(),
            node: add(graph, compiler, module, false),
            counts: *counts,
        };
        vec![mlkiln_tpu::combine(graph, "t:combine", modules.iter().map(part).collect()).unwrap()]
    })
}

#[test]
fn the_result_is_that_of_model_tool_on_every_chip() {
    use Chip::*;
    for (chip, num_core) in [(Bm1684x, 1), (Bm1688, 2), (Cv186x, 1), (Bm1684x2, 4), (Bm1690, 8)] {
        let rig = Rig::new();
        let deploy = Deploy { num_core, ..deploy(chip, Quantize::Bf16) };
        let stage = Module { name: "stage".into(), ..layer(0, 2, deploy.clone(), noise(1)) };
        let dynamic = layer(1, 4, Deploy { dynamic: true, ..deploy.clone() }, noise(2));
        let modules = [(layer(0, 4, deploy, noise(1)), true), (dynamic, true), (stage, false)];
        let built = combine(&rig, &modules);
        let pieces = modules.map(|(module, _)| rig.file(&module.name, &built.bmodel(&module.name)));
        let record = built
            .visit("t:combine")
            .record
            .as_ref()
            .unwrap_or_else(|| panic!("{}", built.errors()));
        let ours = rig.file("ours", &record.outputs[BMODEL]);
        let theirs = rig.path("theirs");

        let output =
            rig.model_tool().arg("--combine").args(pieces).arg("-o").arg(&theirs).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        rig.assert_same_model(&ours, &theirs);
        let nets = Bmodel::open(&theirs).unwrap().nets();
        assert_eq!(nets.iter().map(|net| net.stages.len()).collect::<Vec<_>>(), [2, 1]);
        assert_eq!(nets[0].stages[1].inputs[0].shape, [1, 2]);
        let info = rig.model_tool().arg("--info").arg(&ours).output().unwrap();
        assert!(String::from_utf8_lossy(&info.stdout).contains("bmodel is 4k aligned"), "{info:?}");
    }
}

#[test]
fn pieces_that_should_share_weights_and_do_not_fail_the_size_check() {
    let piece = |number| {
        (layer(number, 4, deploy(Chip::Bm1684x, Quantize::F32), noise(number as u64)), number == 0)
    };
    let errors = combine(&Rig::new(), &[piece(0), piece(1), piece(2)]).errors();
    assert!(errors.contains("should share their weights"), "{errors}");
}
