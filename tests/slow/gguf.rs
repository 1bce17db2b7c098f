//! SmolLM2 through llama.cpp's own converter and quantiser.

use mlkiln_testkit::upstream::{self, assert_same_model};
use mlkiln_testkit::{Project, llama_cpp, repository};

#[test]
fn smollm2_has_the_weights_and_tokens_that_llama_cpp_gives() {
    let source = llama_cpp::smollm2();
    let table = |name: &str, model: &str| {
        format!("[llm.{name}]\nmodel = {model:?}\nseq_length = 64\nquantize = 'bf16'\n")
    };
    let tables = ["converted", "small", "values"].map(|name| table(name, &format!("{name}.gguf")));
    let project = Project::new(&(tables.concat() + &table("source", "source")));
    // A GGUF file holds the rope base as a float, and a whole number gives the tables other last bits.
    let config = std::fs::read_to_string(source.join("config.json")).unwrap();
    project.write("source/config.json", config);
    project.edit("source/config.json", "\"rope_theta\": 100000", "\"rope_theta\": 100000.0");
    let weights = "model.safetensors";
    std::os::unix::fs::symlink(source.join(weights), project.path("source").join(weights)).unwrap();
    llama_cpp::convert(&source, &project.path("converted.gguf"));
    llama_cpp::quantize(&project.path("converted.gguf"), &project.path("small.gguf"), "Q4_K_M");
    llama_cpp::quantize(&project.path("small.gguf"), &project.path("values.gguf"), "F32");
    project.build(&[]);
    for pair in [["converted", "source"], ["small", "values"]] {
        let [ours, twin] = pair.map(|name| project.path(format!("out/{name}/{name}.bmodel")));
        assert_same_model(&ours, &twin);
    }
    let mut python = llama_cpp::python();
    python
        .args(["-c", include_str!("../upstream/gguf/tokens.py")])
        .arg(llama_cpp::program("llama-tokenize"));
    python.arg(repository().join("docs/llm.md")).args(["compare", "small.gguf=out/small/config"]);
    assert!(upstream::succeed(python.current_dir(&project.root)).contains("the same tokens"));
}
