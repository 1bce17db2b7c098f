//! An adapter gives the bmodel of the merged checkpoint, and rebuilds only what it touches.
//! tests/upstream/meaning.rs holds adapters that PEFT wrote against PEFT itself.

use std::fs;

use half::bf16;
use mlkiln_testkit::Project;
use mlkiln_testkit::checkpoint::{Checkpoint, Fill, Format, Model, edit_tensor};
use mlkiln_testkit::upstream::assert_same_model;
use serde_json::{Value, json};

const BUILD: &str =
    "[llm.m]\nmodel = 'model'\nseq_length = 64\nquantize = 'w4bf16'\nadapter = 'lora'\n";
const TWIN: &str = "[llm.m.variant.twin]\nmodel = 'merged'\nadapter = false\n";
const WEIGHTS: &str = "lora/adapter_model.safetensors";
const QUERY: &str = "model.layers.0.self_attn.q_proj";
const DOWN: &str = "model.layers.1.mlp.down_proj";
const EMBEDDING: &str = "model.embed_tokens";

/// An adapter, and its model with the changes so far.
#[derive(Clone)]
struct Tuned {
    /// `config` is adapter_config.json.
    adapter: Checkpoint,
    merged: Checkpoint,
}

fn floats(checkpoint: &Checkpoint, name: &str) -> Vec<f32> {
    checkpoint
        .bytes(name)
        .as_chunks()
        .0
        .iter()
        .map(|half| bf16::from_le_bytes(*half).to_f32())
        .collect()
}

impl Tuned {
    fn new(model: &Model, keys: Value) -> Self {
        let mut adapter = model.checkpoint();
        adapter.tensors.clear();
        adapter.config =
            json!({"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj"]});
        adapter.config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        Self { adapter, merged: model.checkpoint() }
    }

    /// Adds a LoRA of this rank for `module`, and merges it with the factor `scale`.
    fn lora(mut self, module: &str, rank: usize, scale: f32) -> Self {
        let name = format!("{module}.weight");
        let shape = self.merged.tensors[&name].shape.clone();
        let is_embedding = module == EMBEDDING;
        let (endings, [outputs, inputs]) = match is_embedding {
            true => (["embedding_A", "embedding_B"], [shape[1], shape[0]]),
            false => (["A.weight", "B.weight"], [shape[0], shape[1]]),
        };
        let [a, b] =
            [(endings[0], [rank, inputs]), (endings[1], [outputs, rank])].map(|(ending, shape)| {
                let name = format!("base_model.model.{module}.lora_{ending}");
                self.adapter.add(&name, "BF16", &shape, Fill::Around(0.0, 0.05));
                floats(&self.adapter, &name)
            });
        let merged = floats(&self.merged, &name).into_iter().enumerate().flat_map(|(at, value)| {
            let (row, column) = (at / shape[1], at % shape[1]);
            let (output, input) = if is_embedding { (column, row) } else { (row, column) };
            let sum: f32 =
                (0..rank).map(|step| b[output * rank + step] * a[step * inputs + input]).sum();
            bf16::from_f32(value + sum * scale).to_le_bytes()
        });
        let merged = Fill::Bytes(merged.collect());
        self.merged.add(&name, "BF16", &shape, merged);
        self
    }

    /// Adds a trained copy of the weight of `module`.
    fn whole(mut self, module: &str, shape: &[usize]) -> Self {
        let name = format!("base_model.model.{module}.weight");
        self.adapter.add(&name, "BF16", shape, Fill::Around(0.0, 0.05));
        self.merged.add(
            &format!("{module}.weight"),
            "BF16",
            shape,
            Fill::Bytes(self.adapter.bytes(&name)),
        );
        self
    }

    fn write(&self, project: &Project) {
        self.adapter.write(project.path("lora"));
        fs::remove_file(project.path("lora/tokenizer_config.json")).unwrap();
        fs::rename(project.path("lora/config.json"), project.path("lora/adapter_config.json"))
            .unwrap();
        fs::rename(project.path("lora/model.safetensors"), project.path(WEIGHTS)).unwrap();
        self.merged.write(project.path("merged"));
    }

    #[track_caller]
    fn assert_merged_by(&self, project: &Project) {
        self.write(project);
        project.build(&["m", "m.twin"]);
        assert_same_model(
            &project.path("out/m/m.bmodel"),
            &project.path("out/m.twin/m.twin.bmodel"),
        );
    }
}

fn project(model: &Model, more: &str) -> Project {
    let project = Project::new(&format!("{BUILD}{more}")).with_env("MLKILN_PYTHON", "/nonexistent");
    model.write(project.path("model"));
    project
}

#[test]
fn an_adapter_gives_the_merged_model_and_rebuilds_only_its_layers() {
    let model = Model::tiny("llama");
    let project = project(&model, TWIN);
    let keys = json!({"target_modules": ["q_proj", "down_proj"], "use_rslora": true, "modules_to_save": ["model.norm"],
                      "rank_pattern": {"down_proj": 16}, "alpha_pattern": {"layers.1.mlp.down_proj": 2}});
    let tuned = Tuned::new(&model, keys)
        .lora(QUERY, 4, 4.0)
        .lora(DOWN, 16, 0.5)
        .whole("model.norm", &[256]);
    tuned.assert_merged_by(&project);

    project.build(&["m"]).ran_only(&[]);
    edit_tensor(project.path(WEIGHTS), &format!("base_model.model.{QUERY}.lora_B.weight"));
    let run = project.build(&["m"]);
    let is_of_layer_0 = |id: &&str| id.contains("_0:") || *id == "m:combine";
    assert!(
        run.ran().contains(&"m/block_0:bmodel") && run.ran().iter().all(is_of_layer_0),
        "{:?}",
        run.ran()
    );

    // PEFT leaves out the tensors of a layer that `layers_to_transform` does not list.
    let keys = json!({"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [0]});
    Tuned::new(&model, keys).lora(QUERY, 4, 2.0).lora(DOWN, 4, 0.0).assert_merged_by(&project);

    // The adapter may lie in the model's own folder.
    for file in ["adapter_config.json", "adapter_model.safetensors"] {
        fs::copy(project.path("lora").join(file), project.path("model").join(file)).unwrap();
    }
    project.try_build(&["m"]).exits(2).says("only one adapter");
    project.build(&["m", "--set", "adapter=./model/"]).ran_only(&[]);

    // A tied lm_head follows the embedding only if PEFT is told to keep the tie.
    let tied = Model { tied: true, ..model };
    tied.write(project.path("tied"));
    project.edit("Build.toml", "'model'", "'tied'");
    let keys = json!({"target_modules": ["embed_tokens"], "ensure_weight_tying": true});
    let mut tuned = Tuned::new(&tied, keys).lora(EMBEDDING, 4, 2.0);
    tuned.assert_merged_by(&project);
    tuned.adapter.config["ensure_weight_tying"] = json!(false);
    tuned.merged.config["tie_word_embeddings"] = json!(false);
    let original = tied.checkpoint().bytes(&format!("{EMBEDDING}.weight"));
    tuned.merged.add("lm_head.weight", "BF16", &[512, 256], Fill::Bytes(original));
    tuned.assert_merged_by(&project);
    assert!(project.read("out/m/config/config.json").contains("\"tie_word_embeddings\": false"));
}

#[test]
fn an_adapter_brings_its_own_tokens() {
    let model = Model::tiny("llama");
    let project = project(&model, "embedding_disk = true\nruntime = 'own'");
    let tuned = Tuned::new(&model, json!({"modules_to_save": ["embed_tokens", "lm_head"]}));
    let tuned = tuned.whole(EMBEDDING, &[520, 256]).whole("lm_head", &[520, 256]);
    tuned.write(&project);
    project.write("model/README.md", "of the model");
    for (name, text) in [
        ("README.md", ""),
        ("tokenizer.model", "new"),
        ("tokenizer_config.json", "{\"chat_template\": \"\"}"),
    ] {
        project.write(format!("lora/{name}"), text);
    }
    project.build(&["m:config", "m/embedding:bin"]);
    let folder = project.path("out/m/pieces/m/config/config");
    let mut names: Vec<_> =
        fs::read_dir(&folder).unwrap().map(|file| file.unwrap().file_name()).collect();
    names.sort();
    assert_eq!(names, ["README.md", "config.json", "tokenizer.model", "tokenizer_config.json"]);
    assert_eq!(project.read(folder.join("README.md")), "of the model");
    assert!(project.read(folder.join("config.json")).contains("\"vocab_size\": 520"));
    let table = fs::read(project.path("out/m/pieces/embedding/bin/embedding.bin")).unwrap();
    assert!(table == tuned.merged.bytes(&format!("{EMBEDDING}.weight")));
}

#[test]
fn inspect_shows_what_a_targets_adapter_changes() {
    let model = Model::tiny("llama");
    let project = project(&model, "variant.plain.adapter = false");
    let tuned = Tuned::new(&model, json!({"modules_to_save": ["embed_tokens", "lm_head"]}));
    let tuned = tuned.whole(EMBEDDING, &[520, 256]).whole("lm_head", &[520, 256]);
    tuned.lora(QUERY, 4, 2.0).write(&project);
    let shown = project.run(&["inspect", "m", "--json"]).ok().json();
    let adapter =
        json!({"name": "lora", "revision": null, "merged": 1, "ranks": [4], "replaced": 2});
    assert_eq!([&shown["adapter"], &shown["vocab"]], [&adapter, &json!(520)]);
    project.run(&["inspect", "m"]).ok().says("lora; merged into 1 of the tensors, with rank 4");
    let plain = project.run(&["inspect", "m.plain", "--json"]).ok().json();
    assert_eq!([&plain["adapter"], &plain["vocab"]], [&Value::Null, &json!(512)]);
}

#[test]
fn what_cannot_be_merged_is_refused_by_name() {
    let model = Model::tiny("llama");
    let project = project(&model, "");
    for (keys, cause) in [
        (json!({"peft_type": "IA3"}), "`peft_type` is IA3"),
        (json!({"init_lora_weights": "pissa"}), "`init_lora_weights` is pissa"),
        (json!({"lora_bias": true}), "`lora_bias`"),
        (json!({"trainable_token_indices": [1]}), "`trainable_token_indices`"),
        (json!({"alora_invocation_tokens": [1]}), "`alora_invocation_tokens`"),
        (json!({"use_twist": true}), "`use_twist` is not known"),
        (json!({"use_dora": true}), "`use_dora`"),
        (json!({"r": 8}), "the rank `r` call for [8, 256]"),
        (json!({"target_modules": ["k_proj"]}), "changes nothing"),
        (json!({"target_modules": "("}), "`target_modules`"),
    ] {
        Tuned::new(&model, keys).lora(QUERY, 4, 1.0).write(&project);
        project.run(&["plan"]).exits(1).says(cause);
    }
    Tuned::new(&model, json!({"target_modules": ["down_proj"]})).lora(DOWN, 4, 1.0).write(&project);
    project.run(&["plan"]).ok().says("no LoRA for 1 of the modules");
    project.run(&["plan", "--set", "frontend=upstream"]).exits(2).says("merge_and_unload");
    for (other, status, cause) in [
        (Model { layers: 1, ..model.clone() }, 1, "the model has no model.layers.1"),
        (Model { ffn: 256, ..model.clone() }, 1, "trained on this model"),
        (Model { format: Format::Gptq { bits: 4 }, ..model }, 2, "already quantised"),
    ] {
        other.write(project.path("model"));
        project.run(&["plan"]).exits(status).says(cause);
    }
}

#[test]
fn no_mutation_of_an_adapters_header_crashes_a_build() {
    let model = Model {
        layers: 1,
        hidden: 64,
        ffn: 64,
        heads: 1,
        kv_heads: 1,
        vocab: 8,
        ..Model::tiny("llama")
    };
    let project = project(&model, "embedding_disk = true\nruntime = 'own'");
    let keys = json!({"target_modules": ["embed_tokens", "q_proj"]});
    Tuned::new(&model, keys)
        .lora(EMBEDDING, 4, 1.0)
        .lora(QUERY, 4, 1.0)
        .whole("lm_head", &[8, 64])
        .write(&project);
    let whole = fs::read(project.path(WEIGHTS)).unwrap();
    let header = 8 + usize::from(u16::from_le_bytes([whole[0], whole[1]]));
    let cases = std::env::var("MLKILN_FUZZ_CASES").map_or(60, |cases| cases.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    let mut built = 0;
    for case in 0..cases {
        let mut bytes = whole.clone();
        // An exchange of two bytes keeps more headers readable than a random byte does.
        let at = random.usize(..header);
        match case {
            0 => {}
            _ if random.bool() => bytes.swap(at, at + random.usize(1..4)),
            _ => bytes[at] = *random.choice(b"019,.AB ").unwrap(),
        }
        project.write(WEIGHTS, bytes);
        let run = project.try_build(&["m/embedding:bin"]);
        assert!(
            (0..=2).contains(&run.status) && !run.stderr.contains("panic"),
            "{case}: {}",
            run.stderr
        );
        built += usize::from(run.status == 0);
    }
    assert!((1..cases).contains(&built), "{built}");
}
