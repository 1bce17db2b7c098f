//! What a change to a language model or to its settings rebuilds.

use std::fs;
use std::os::unix::fs::symlink;
use std::time::{Duration, SystemTime};

use mlkiln_testkit::checkpoint::{Fill, Model, edit_tensor};
use mlkiln_testkit::upstream::{assert_same_model, succeed};
use mlkiln_testkit::{Project, Run, through, wait_until};

const TOML: &str = "[llm.m]\nmodel = 'the modèl'\nseq_length = 64\nquantize = 'w4bf16'\n";
const MODEL: &str = "the modèl";
const WEIGHTS: &str = "the modèl/model.safetensors";
const BMODEL: &str = "out/m/m.bmodel";

fn model() -> Model {
    Model { layers: 3, tied: true, ..Model::tiny("qwen3") }
}

fn built() -> Project {
    let project = Project::new(TOML);
    model().write(project.path(MODEL));
    project.build(&[]);
    project
}

fn bytes(project: &Project, path: &str) -> Vec<u8> {
    fs::read(project.path(path)).unwrap()
}

/// Asserts that these pieces were written and linked again, and combined, and that nothing else ran.
#[track_caller]
fn rebuilt_only(run: Run, pieces: &[&str]) {
    let nodes =
        pieces.iter().flat_map(|piece| ["mlir", "bmodel"].map(|step| format!("m/{piece}:{step}")));
    // The pieces share their packed weights, which whichever comes first makes.
    let mut packed = pieces.iter().map(|piece| format!("m/{piece}:weights"));
    let packed = packed.find(|id| run.ran().contains(&id.as_str()));
    let nodes: Vec<_> = nodes.chain(packed).chain(["m:combine".to_owned()]).collect();
    run.ran_only(&nodes.iter().map(String::as_str).collect::<Vec<_>>());
}

/// The bytes that a build reads, by the kernel's count.
fn bytes_read_by_a_build(project: &Project) -> u64 {
    let shell = ["/bin/sh", "-c", "\"$0\" build && cat /proc/$$/io"];
    let counts = succeed(&mut through(&shell, &project.command(&[])));
    counts.lines().find_map(|line| line.strip_prefix("rchar: ")).unwrap().parse().unwrap()
}

#[test]
fn only_the_content_of_a_model_counts() {
    let project = built();
    let first = bytes(&project, BMODEL);
    project.build(&[]).ran_only(&[]);

    let now = SystemTime::now();
    for file in fs::read_dir(project.path(MODEL)).unwrap() {
        fs::File::open(file.unwrap().path()).unwrap().set_modified(now).unwrap();
    }
    project.build(&[]).ran_only(&[]);

    wait_until("the files are two seconds old", || {
        now.elapsed().unwrap() > Duration::from_millis(2200)
    });
    project.build(&[]);
    let (read, size) = (bytes_read_by_a_build(&project), bytes(&project, WEIGHTS).len() as u64);
    assert!(read < size / 8, "a no-op build read {read} bytes; the weights have {size}");

    model().checkpoint().write_sharded(project.path(MODEL), 3);
    project.build(&[]).ran_only(&[]);

    // Another project, target name and folder, laid out as the hub's cache is.
    let other =
        project.sibling("other", &TOML.replace("llm.m", "llm.n").replace(MODEL, "snapshot"));
    fs::create_dir(other.path("snapshot")).unwrap();
    for (index, file) in fs::read_dir(project.path(MODEL)).unwrap().map(Result::unwrap).enumerate()
    {
        other.write(format!("blobs/{index}"), fs::read(file.path()).unwrap());
        symlink(format!("../blobs/{index}"), other.path("snapshot").join(file.file_name()))
            .unwrap();
    }
    other.build(&[]).ran_only(&[]);
    assert!(bytes(&other, "out/n/n.bmodel") == first);
    assert_eq!(other.read("out/n/config/config.json"), project.read("the modèl/config.json"));
}

#[test]
fn a_tensor_rebuilds_the_pieces_that_read_it() {
    let project = built();
    let first = bytes(&project, BMODEL);
    let edited = |tensor| {
        edit_tensor(project.path(WEIGHTS), tensor);
        project.build(&[])
    };
    rebuilt_only(edited("model.layers.1.mlp.up_proj.weight"), &["block_1", "block_cache_1"]);
    assert!(bytes(&project, BMODEL) != first);
    edited("model.layers.1.mlp.up_proj.weight").ran_only(&[]);
    assert!(bytes(&project, BMODEL) == first);
    rebuilt_only(edited("model.norm.weight"), &["block_2", "block_cache_2"]);
    rebuilt_only(edited("model.embed_tokens.weight"), &["embedding", "embedding_cache", "lm_head"]);

    // A warm cache does not hide a bias that has appeared.
    let mut biased = model().checkpoint();
    biased.add("model.layers.0.self_attn.o_proj.bias", "BF16", &[256], Fill::Around(0.0, 0.1));
    biased.write(project.path(MODEL));
    project.try_build(&[]).exits(1).says("config.json calls for no such bias");
    model().checkpoint().write(project.path(MODEL));
    project.build(&[]).ran_only(&[]);

    project.edit("the modèl/tokenizer_config.json", "</s>", "<end>");
    project.build(&[]).ran_only(&["m:config"]);
    assert!(project.read("out/m/config/tokenizer_config.json").contains("<end>"));
}

#[test]
fn a_setting_rebuilds_the_pieces_that_use_it() {
    let project = built();
    let pieces_run = |step: &str, run: &Run| -> Vec<String> {
        run.ran()
            .iter()
            .filter_map(|id| Some(id.strip_prefix("m/")?.strip_suffix(step)?.to_owned()))
            .collect()
    };
    let blocks =
        ["block_0", "block_1", "block_2", "block_cache_0", "block_cache_1", "block_cache_2"];

    project.edit("Build.toml", "w4bf16", "w8bf16");
    let run = project.build(&[]);
    assert!(pieces_run(":mlir", &run).is_empty());
    assert_eq!(pieces_run(":bmodel", &run), blocks);

    project.edit("the modèl/config.json", "10000.0", "20000.0");
    assert_eq!(pieces_run(":bmodel", &project.build(&[])), blocks);

    project.edit("Build.toml", "seq_length", "max_input_length = 32\nseq_length");
    assert_eq!(
        pieces_run(":bmodel", &project.build(&[])),
        ["block_0", "block_1", "block_2", "embedding"]
    );
}

#[test]
fn outputs_inside_the_models_folder_do_not_feed_back() {
    let project = Project::new(&TOML.replace(MODEL, "."));
    model().write(&project.root);
    project.run(&["build", "--report", "report.json"]).ok();
    project.build(&[]).ran_only(&[]);

    let inner = project.sibling("my projèct/builds", &TOML.replace(MODEL, ".."));
    fs::remove_file(project.path("Build.toml")).unwrap();
    fs::remove_file(project.path("Build.lock")).unwrap();
    fs::remove_file(project.path("report.json")).unwrap();
    inner.build(&[]).ran_only(&[]);
    inner.build(&[]).ran_only(&[]);
    for project in [project, inner] {
        let listing = fs::read_dir(project.path("out/m/config")).unwrap();
        let mut names: Vec<_> = listing.map(|entry| entry.unwrap().file_name()).collect();
        names.sort();
        assert_eq!(
            names,
            ["chat_template.jinja", "config.json", "tokenizer.json", "tokenizer_config.json"]
        );
    }
}

/// Each build is killed a little later than the last, until one gets through.
#[test]
fn a_build_that_is_killed_again_and_again_keeps_its_work_and_ends_right() {
    let project = Project::new(TOML);
    model().write(project.path(MODEL));
    let mut delay = Duration::from_millis(10);
    let last = loop {
        let running = project.start_build(&[]);
        std::thread::sleep(delay);
        running.signal("KILL");
        match running.finish() {
            run if run.status == -9 => delay = delay * 5 / 4,
            run => break run.ok(),
        }
    };
    assert!(
        last.with_status("cached")
            .iter()
            .any(|id| id.ends_with(":template") || id.ends_with(":bmodel")),
        "{}",
        last.stderr
    );
    project.build(&[]).ran_only(&[]);
    assert_same_model(&project.path(BMODEL), &built().path(BMODEL));
}

#[test]
fn a_target_keeps_no_stale_piece_in_its_folder() {
    let project = built();
    project.build(&["m/block_0", "m/block_1"]);
    edit_tensor(project.path(WEIGHTS), "model.layers.1.mlp.up_proj.weight");
    project.build(&[]);
    assert!(project.path("out/m/pieces/block_0/bmodel/block_0.bmodel").exists());
    assert!(!project.path("out/m/pieces/block_1").exists());
    project.build(&["m", "m/block_1"]).ran_only(&[]);
    project.build(&[]);
    assert!(project.path("out/m/pieces/block_1/bmodel/block_1.bmodel").exists());
}
