//! The classifier of examples/digits, which plain int8 ruins: found out, measured and repaired.

use std::fs;

use mlkiln_testkit::upstream::{command, environment, succeed};
use mlkiln_testkit::{Project, repository};
use serde_json::Value;

/// The example, and the folder `unseen` with images that nothing in it has met.
fn example() -> Project {
    let project = Project::new("").with_env("MLKILN_PYTHON", environment());
    let example = repository().join("examples/digits");
    succeed(command("python").arg(example.join("train.py")).arg(&project.root));
    for file in ["Build.toml", "digits.onnx", "labels.txt"] {
        project.write(file, fs::read(example.join(file)).expect("the example has it"));
    }
    project
}

fn eval(project: &Project, arguments: &[&str]) -> Value {
    project.run(&[&["eval", "--json"], arguments].concat()).ok().json()["targets"]["digits"].take()
}

#[test]
fn a_classifier_that_int8_ruins_is_stopped_and_then_repaired() {
    let project = example();
    let gated = project.read("Build.toml");
    let plain = gated.replace("mixed_precision = true", "").replace(", min_top1 = 0.98", "");
    project.write("Build.toml", &plain);
    let run =
        project.try_build(&[]).exits(1).says("on 16 samples of `dataset`, the output `scores`");
    run.says("`mixed_precision = true`");
    assert!(!project.path("out/digits").exists());

    let bad = eval(&project, &["--layers"]);
    assert_eq!(bad["samples"], 100);
    assert!(bad["top1"].as_f64() < Some(0.5) && bad["accuracy"].as_f64() < Some(0.5), "{bad}");
    assert!(bad["reference_accuracy"].as_f64() > Some(0.9), "{bad}");
    assert!(project.path("validation").join(bad["worst"][0]["sample"].as_str().unwrap()).exists());
    assert_eq!(bad["executed_by"], "interpreter");
    let run = project.try_build(&["--set", "eval.min_top1=0.98"]).exits(1);
    assert_eq!(run.says("below `eval.min_top1` = 0.98").ran(), [] as [&str; 0]);

    project.write("Build.toml", &gated);
    project.build(&[]).says("put 2 of 6 layers in BF16").says("; after: top-1 ");
    let table = project.read("out/digits/quantize_table.txt");
    assert_eq!(table, "# layer format\nhidden1_Relu BF16\nhidden2_Relu BF16\n");
    let manifest = project.read("out/digits/mlkiln-manifest.json");
    assert!(manifest.contains("\"reference_accuracy\""), "{manifest}");
    project.build(&[]).ran_only(&[]);
    project.build(&["--set", "eval.min_top1=0.97"]).ran_only(&["digits:gate"]);
    let good = eval(&project, &["--dataset", "unseen", "--labels", "unseen.txt"]);
    assert!(good["samples"] == 297 && good["top1"].as_f64() >= Some(0.97), "{good}");

    // The trials that it has made are all that a hopeless search needs.
    let run = project.try_build(&["--set", "eval.min_cosine=1"]).exits(1);
    let run = run.says("no table meets the limits. The best reached top-1").says("plain int8 has");
    assert_eq!(run.ran(), [] as [&str; 0]);

    // The table gives the same bmodel without a search.
    project.write("table.txt", table);
    project.write("Build.toml", format!("{plain}quantize_table = 'table.txt'"));
    project.build(&[]).ran_only(&[]);
    let run = project.run(&["run", "digits", "--input", "validation/000.png"]).ok();
    let labels = project.read("labels.txt");
    let digit = labels.split_whitespace().nth(1).expect("a label");
    run.says("scores: float32[1, 10]").says(&format!("highest at {digit} ("));
    unusable_samples_are_named(&project);
}

fn unusable_samples_are_named(project: &Project) {
    const WRITE: &str = "import numpy as np; np.save('arrays/good', np.ones((8, 8))); \
                         np.save('arrays/wide', np.ones((1, 1, 4, 16), 'f4'))";
    project.write("arrays/torn.npy", "no array");
    succeed(command("python").current_dir(&project.root).args(["-c", WRITE]));
    let run = project.run(&["eval", "--dataset", "arrays"]).exits(1);
    let run = run.says("the sample `torn.npy` cannot be read").says("these 2 samples");
    run.says("`wide.npy` has the shape [1, 1, 4, 16], but the input `image` takes [1, 1, 8, 8]");
    project.write("more.txt", "000.png 1\n999.png 2");
    project
        .run(&["eval", "--labels", "more.txt"])
        .exits(2)
        .says("line 2 of `more.txt` labels `999.png`");
}
