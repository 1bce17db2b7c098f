//! Sizes at which 32-bit numbers overflow. The tests need 14 GB of disk and 5 GB of memory.

use mlkiln_testkit::checkpoint::{Fill, Model};
use mlkiln_testkit::{Project, upstream};

/// A check code is computed as a section is packed, so it shows that the tables point at that section.
const CHECK: &str = r#"
import hashlib, sys
from pathlib import Path
from bmodel_diff import read_fields, read_schema
tables = read_schema(next(Path(sys.argv[1]).rglob("bmodel.fbs")))
fields = read_fields(Path(sys.argv[2]), tables)
sections = {key: blob for key, blob in fields.items() if key.endswith(".binary_coeff")}
for key, blob in sections.items():
    assert hashlib.sha256(blob).digest() == fields[key.replace("binary_coeff", "check_code")], key
print(len(sections), "sections match their check codes")
"#;

#[test]
fn files_beyond_4_gib_are_read_and_written() {
    let project = Project::new(
        "[llm.m]\nmodel = \"model\"\nseq_length = 64\nquantize = \"bf16\"\ndynamic = true\n",
    );
    let model = Model {
        layers: 140,
        hidden: 1024,
        ffn: 4096,
        heads: 16,
        kv_heads: 8,
        ..Model::tiny("llama")
    };
    let mut checkpoint = model.checkpoint();
    // Random bytes are quick to make, and without these bits they are small finite numbers.
    checkpoint.tensors.values_mut().for_each(|tensor| tensor.fill = Fill::Bits(0xBD));
    checkpoint.write(project.path("model"));
    project.build(&[]);

    let bmodel = project.path("out/m/m.bmodel");
    assert!(bmodel.metadata().unwrap().len() > 4 << 30);
    let mut check = upstream::command("python");
    check
        .env("PYTHONPATH", mlkiln_testkit::repository().join("tools"))
        .env("PYTHONDONTWRITEBYTECODE", "1");
    let printed =
        upstream::succeed(check.args(["-c", CHECK]).arg(upstream::package()).arg(&bmodel));
    assert!(printed.starts_with("283 sections"), "{printed}");
    let info = upstream::succeed(upstream::command("model_tool").arg("--info").arg(&bmodel));
    assert!(info.contains("[block_139]"), "{info}");
}

#[test]
fn a_section_beyond_512_mib_is_linked_as_it_is_compiled() {
    let project =
        Project::new("[llm.m]\nmodel = \"model\"\nseq_length = 64\nquantize = \"bf16\"\n");
    let model =
        Model { layers: 1, hidden: 2048, heads: 16, vocab: (1 << 17) + 64, ..Model::tiny("llama") };
    let mut checkpoint = model.checkpoint();
    checkpoint.tensors.values_mut().for_each(|tensor| tensor.fill = Fill::Bits(0xBD));
    checkpoint.write(project.path("model"));
    assert_eq!(project.build(&["m/lm_head:bmodel"]).node("m/lm_head:bmodel")["method"], "linked");
    project.run(&["verify", "m/lm_head", "--no-emulator"]).ok().says("same");
}
