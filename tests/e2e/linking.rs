//! Linking gives the model that compiling gives, and starts the compiler only for a new shape.

use std::path::Path;
use std::process::Command;

use mlkiln_testkit::checkpoint::{Fill, Format, Model, edit_tensor};
use mlkiln_testkit::{Project, Run, files_below, repository, toolchain_dir};

fn four_layers(family: &'static str) -> Model {
    Model { layers: 4, ..Model::tiny(family) }
}

fn target(name: &str, model: &str, keys: &str) -> String {
    format!("[llm.{name}]\nmodel = \"{model}\"\nseq_length = 64\n{keys}\n")
}

/// The nodes that ran and made their result by this method.
fn made<'a>(run: &'a Run, method: &str) -> Vec<&'a str> {
    run.ran().into_iter().filter(|id| run.node(id)["method"] == method).collect()
}

fn assert_same_model(first: &Path, second: &Path) {
    let mut diff = Command::new("python3");
    diff.arg(repository().join("tools/bmodel_diff.py")).arg(toolchain_dir()).args([first, second]);
    let output = diff.output().expect("python3 runs");
    assert!(
        output.status.success(),
        "{}: {}",
        first.display(),
        String::from_utf8_lossy(&output.stdout)
    );
}

/// Builds `model` with `keys` both ways, and gives the run that linked.
fn linked_equals_compiled(project: &Project, model: &str, keys: &str) -> Run {
    project.write(
        "Build.toml",
        target("a", model, keys) + &target("b", model, &format!("{keys}\nlink = false")),
    );
    let linked = project.build(&["a"]);
    let compiled = project.build(&["b"]);
    assert!(
        made(&compiled, "linked").is_empty() && !made(&compiled, "compiled").is_empty(),
        "{keys}"
    );
    assert_same_model(&project.path("out/a/a.bmodel"), &project.path("out/b/b.bmodel"));
    linked
}

/// The pieces that were compiled although they were to be linked.
fn fallbacks(run: &Run) -> Vec<&str> {
    made(run, "compiled").into_iter().filter(|id| id.ends_with(":bmodel")).collect()
}

/// Every mode, with the group sizes and symmetry shifted by `turn` from chip to chip.
fn every_mode_links(chip: &str, model: Model, turn: usize) {
    let project = Project::new("");
    let mut groups = [(64, false), (128, true), (32, false), (64, true), (0, false)]
        .into_iter()
        .cycle()
        .skip(turn);
    for (half, dtype) in [("bf16", "bfloat16"), ("f16", "float16")] {
        Model { dtype, ..model.clone() }.write(project.path(half));
        for prefix in ["", "w8", "w4"] {
            let mut keys = format!("chip = \"{chip}\"\nquantize = \"{prefix}{half}\"");
            if !prefix.is_empty() {
                let (size, symmetric) = groups.next().expect("a cycle has no end");
                keys += &format!("\nq_group_size = {size}\nsymmetric = {symmetric}");
            }
            let run = linked_equals_compiled(&project, half, &keys);
            assert!(
                fallbacks(&run).is_empty() && made(&run, "linked").len() >= 8,
                "{keys}\n{}",
                run.stderr
            );
        }
    }
}

#[test]
fn every_mode_links_on_bm1684x() {
    every_mode_links("bm1684x", four_layers("qwen2"), 0);
}

#[test]
fn every_mode_links_on_bm1688() {
    every_mode_links("bm1688", four_layers("qwen2"), 1);
}

#[test]
fn every_mode_links_on_cv186x() {
    every_mode_links("cv186x", four_layers("llama"), 2);
}

#[test]
fn every_mode_links_on_bm1684x2() {
    every_mode_links("bm1684x2", four_layers("qwen3"), 3);
}

#[test]
fn every_mode_links_on_bm1690() {
    // At four bits the compiler cannot spread a narrower model over this chip's eight cores.
    every_mode_links(
        "bm1690",
        Model { hidden: 512, ffn: 1024, heads: 8, kv_heads: 8, ..four_layers("qwen3") },
        0,
    );
}

#[test]
fn checkpoints_that_are_quantised_already_link() {
    let project = Project::new("");
    let narrow = Model { dtype: "float16", ..four_layers("qwen2") };
    let wide = Model { hidden: 512, ffn: 1024, heads: 8, kv_heads: 8, ..narrow.clone() };
    let cases = [
        (&narrow, Format::Awq, "bm1684x"),
        (&narrow, Format::Gptq { bits: 8 }, "bm1688"),
        (&narrow, Format::Compressed { bits: 4, symmetric: true }, "bm1684x2"),
        (&wide, Format::Gptq { bits: 4 }, "bm1690"),
    ];
    for (model, format, chip) in cases {
        Model { format, ..model.clone() }.write(project.path("model"));
        let run = linked_equals_compiled(
            &project,
            "model",
            &format!("chip = \"{chip}\"\ndynamic = true\nruntime = \"own\""),
        );
        assert!(fallbacks(&run).is_empty(), "{format:?}\n{}", run.stderr);
    }
}

#[test]
fn decode_stages_history_and_lora_link() {
    let project = Project::new("");
    Model { tied: true, ..four_layers("qwen3") }.write(project.path("model"));
    for keys in ["use_history_kv = true\nchunk_length = 32", "lora_max_rank = 8\nruntime = \"own\""]
    {
        let run =
            linked_equals_compiled(&project, "model", &format!("quantize = \"w4bf16\"\n{keys}"));
        assert!(fallbacks(&run).iter().all(|id| !id.contains("block")), "{keys}\n{}", run.stderr);
    }
}

#[test]
fn odd_layers_give_the_compiled_model_and_only_one_that_steers_is_compiled() {
    let project = Project::new("");
    let mut checkpoint = Model { layers: 6, ..Model::tiny("qwen2") }.checkpoint();
    let twin = checkpoint.bytes("model.layers.3.mlp.up_proj.weight");
    for (name, tensor) in &mut checkpoint.tensors {
        let is_vector = tensor.shape.len() == 1;
        tensor.fill = match name.split('.').nth(2) {
            Some("0") => Fill::Around(0.0, 0.0),
            Some("1") => Fill::Around(if is_vector { 1.0 } else { -0.5 }, 0.0),
            Some("2") => Fill::Around(0.0, 1e-38),
            Some("3") if name.contains("mlp") => Fill::Bytes(twin.clone()),
            Some("4") if name.contains("o_proj") => Fill::Around(1.0, 0.1),
            _ if name == "lm_head.weight" => Fill::Around(1.0, 0.0),
            _ => continue,
        };
    }
    checkpoint.write(project.path("model"));
    let run = linked_equals_compiled(&project, "model", "quantize = \"w4bf16\"");
    assert_eq!(fallbacks(&run), ["a/block_4:bmodel", "a/block_cache_4:bmodel"]);
    run.says("model.layers.4.self_attn.o_proj.weight")
        .says("has positive values and no negative one");
}

#[test]
fn the_compiler_runs_once_for_each_shape_and_never_for_a_fine_tune() {
    let project = Project::new(&target("a", "model", "quantize = \"w4bf16\""));
    let model = Model { tied: true, ..four_layers("llama") };
    model.write(project.path("model"));
    let steps = |run: &Run, step| run.ran().iter().filter(|id| id.ends_with(step)).count();

    let cold = project.build(&[]);
    assert_eq!((made(&cold, "compiled").len(), steps(&cold, ":template")), (7, 7));
    assert_eq!(steps(&cold, ":weights"), 5, "one for each layer, and one for the tied embedding");

    Model { seed: 2, ..model }.write(project.path("model"));
    let tuned = project.build(&[]);
    assert_eq!((made(&tuned, "compiled").len(), made(&tuned, "linked").len()), (0, 11));

    edit_tensor(project.path("model/model.safetensors"), "model.layers.2.mlp.up_proj.weight");
    let edited = project.build(&[]);
    assert_eq!(made(&edited, "linked"), ["a/block_2:bmodel", "a/block_cache_2:bmodel"]);
    assert_eq!((made(&edited, "compiled").len(), steps(&edited, ":weights")), (0, 1));

    let unlinked = project.build(&["--no-link"]);
    assert_eq!((made(&unlinked, "compiled").len(), steps(&unlinked, ":template")), (11, 0));
}

#[test]
fn the_cache_holds_each_big_section_once() {
    let project = Project::new(&target("a", "model", "quantize = \"bf16\""));
    Model { tied: true, ..four_layers("llama") }.write(project.path("model"));
    project.build(&[]);
    project.build(&["--no-link"]);
    let usage = Command::new("du").arg("-sb").arg(&project.cache).output().unwrap().stdout;
    let cache: u64 = String::from_utf8_lossy(&usage).split('\t').next().unwrap().parse().unwrap();
    let bmodel = project.path("out/a/a.bmodel").metadata().unwrap().len();
    assert!(cache * 2 < bmodel * 3, "a cache of {cache} bytes for a bmodel of {bmodel}");
}

#[test]
fn another_length_or_one_other_tensor_adds_little_to_the_cache_and_to_a_remote() {
    let project = Project::new(&target("a", "model", "quantize = \"w8bf16\""));
    let remote = project.outside("remote");
    std::fs::create_dir(&remote).unwrap();
    let project = project.with_env("MLKILN_REMOTE_CACHE", format!("file://{}", remote.display()));
    let model = Model { hidden: 1024, ffn: 512, heads: 16, kv_heads: 16, ..four_layers("qwen3") };
    let mut checkpoint = model.checkpoint();
    checkpoint.tensors.values_mut().for_each(|tensor| tensor.fill = Fill::Bits(0xBD));
    checkpoint.write(project.path("model"));
    project.build(&[]);

    let bmodel = project.path("out/a/a.bmodel").metadata().unwrap().len();
    let size_of = |folder: &Path| -> u64 {
        files_below(folder).iter().map(|file| folder.join(file).metadata().unwrap().len()).sum()
    };
    let build_adding_little = |arguments: &[&str]| {
        let folders = [&project.cache, &remote];
        let before = folders.map(|folder| size_of(folder));
        let run = project.build(arguments);
        for (folder, before) in folders.into_iter().zip(before) {
            let added = size_of(folder) - before;
            assert!(before > bmodel && added > 0, "{} is not in use", folder.display());
            assert!(added * 100 <= bmodel * 3, "{added} bytes for a bmodel of {bmodel}");
        }
        run
    };
    let longer = build_adding_little(&["--set", "seq_length=128"]);
    assert_eq!(made(&longer, "linked").len(), 9, "the blocks and the prompt's embedding");
    assert!(!longer.ran().iter().any(|id| id.ends_with(":weights")), "{:?}", longer.ran());

    edit_tensor(project.path("model/model.safetensors"), "model.layers.2.mlp.up_proj.weight");
    build_adding_little(&[]);
}

#[test]
fn a_nan_in_a_checkpoint_stops_the_build_with_the_tensors_name() {
    let project = Project::new(&target("a", "model", "quantize = \"bf16\"\ndynamic = true"));
    let mut checkpoint = Model::tiny("llama").checkpoint();
    checkpoint.tensors.get_mut("model.embed_tokens.weight").unwrap().fill =
        Fill::Around(f32::NAN, 0.0);
    checkpoint.write(project.path("model"));
    project.try_build(&[]).exits(1).says("model.embed_tokens.weight").says("holds NaN");
    assert!(!project.path("out/a/a.bmodel").exists());
}
