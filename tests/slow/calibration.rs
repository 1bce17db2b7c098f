//! Calibration of a real model, and calibrated pieces on the chips' emulators.

use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::upstream::environment;
use mlkiln_testkit::{Project, prose, tokenizer};

#[test]
fn calibration_leaves_smollm2_a_fraction_of_the_error_of_plain_rounding() {
    let project = Project::new(
        "[llm.plain]\nmodel = 'hf:HuggingFaceTB/SmolLM2-135M-Instruct'\nseq_length = 256\n\
         quantize = 'w4bf16'\n[llm.plain.variant.calibrated]\ncalibration_text = 'samples.txt'\n",
    );
    project.write("samples.txt", prose::calibration());
    project.build(&[]);
    for ((kind, text), limit) in prose::unseen().into_iter().zip([0.3, 0.3, 0.5]) {
        project.write("unseen.txt", text);
        let answer = project.run(&["eval", "--text", "unseen.txt", "--tokens", "1024", "--json"]);
        let answer = answer.ok().json();
        let kl = |target: &str| answer["targets"][target]["kl"].as_f64().unwrap();
        let (calibrated, plain) = (kl("plain.calibrated"), kl("plain"));
        println!("{kind}: {calibrated:.3} against {plain:.3}");
        assert!(calibrated < limit * plain, "{kind}: {calibrated} against {plain}");
    }
}

fn runs_on_the_emulator(chip: &str) {
    let project = Project::new(&format!(
        "[llm.m]\nmodel = 'model'\nseq_length = 16\nchip = '{chip}'\nquantize = 'w4bf16'\n\
         calibration_text = 'samples.txt'\ncalibration_tokens = 2048\n\
         quantize_pieces = {{ lm_head = 'w8bf16' }}\n"
    ));
    let project = project.with_env("MLKILN_PYTHON", environment());
    Model { layers: 1, tied: true, ..Model::tiny("qwen3") }.write(project.path("model"));
    tokenizer::write(project.path("model"));
    project.write("samples.txt", prose::calibration());

    // The reference holds the chosen codes too, so only 16-bit arithmetic is left to differ. Plain
    // rounding to 4 bits would not reach this cosine.
    let verify = ["verify", "m/block_*", "m/lm_head", "--min-cosine", "0.999", "--json"];
    let answer = project.run(&verify).ok().json();
    let pieces = answer["pieces"].as_array().unwrap();
    assert_eq!(pieces.len(), 3);
    for piece in pieces {
        assert!(piece["cosine"].is_f64() && piece["same_as_recompiled"] == true, "{piece}");
    }

    let run = ["run", "m", "--raw", "--prompt", "The", "--max-tokens", "3", "--json"];
    let on_host = project.run(&run).ok().json();
    assert_eq!(on_host["tokens"].as_array().unwrap().len(), 3);
    assert_eq!(project.run(&[&run[..], &["--emulator"]].concat()).ok().json(), on_host);
}

#[test]
fn calibrated_pieces_and_an_8_bit_head_run_on_bm1684x() {
    runs_on_the_emulator("bm1684x");
}

#[test]
fn calibrated_pieces_and_an_8_bit_head_run_on_bm1688() {
    runs_on_the_emulator("bm1688");
}
