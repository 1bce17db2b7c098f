//! `mlkiln convert`, and the tables in the code and the docs, agree with `llm_convert.py`.

use std::collections::BTreeSet;
use std::fs;

use mlkiln_llm::{CONVERTERS, Converter};
use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::upstream::{self, Reference};
use mlkiln_testkit::{Project, repository};
use serde_json::{Value, json};

/// The words of `text` that are flags.
fn flags_in(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c));
    words
        .filter(|word| word.starts_with('-') && word.ends_with(|c: char| c.is_ascii_alphabetic()))
        .collect()
}

/// The first cells of the table in a section of a page of the docs.
fn first_cells(page: &str, section: &str) -> String {
    let text = fs::read_to_string(repository().join("docs").join(page)).unwrap();
    let section = text.split("\n## ").find(|text| text.starts_with(section)).unwrap();
    section.lines().filter_map(|line| line.strip_prefix("| ")?.split('|').next()).collect()
}

#[test]
fn the_documented_flags_are_upstreams_and_convert_takes_each() {
    let help = upstream::succeed(upstream::command("llm_convert.py").arg("--help"));
    let options: Vec<_> = help
        .lines()
        .filter(|line| line.starts_with("  -"))
        .map(|line| line[2..].split("  ").next().unwrap())
        .collect();
    let documented = first_cells("convert.md", "Flags");
    assert_eq!(flags_in(&documented), flags_in(&options.join(" ")));

    let project = Project::new("");
    for spelling in options.iter().flat_map(|option| option.split(", ")) {
        let (flag, placeholder) = spelling.split_once(' ').unwrap_or((spelling, ""));
        let values: Vec<_> = match placeholder.strip_prefix('{') {
            Some(choices) => choices.trim_end_matches('}').split(',').map(Some).collect(),
            None => vec![(!placeholder.is_empty()).then_some("1")],
        };
        for value in values {
            let words: Vec<_> = ["convert", flag].into_iter().chain(value).chain(["-V"]).collect();
            project.run(&words).ok();
        }
    }
}

#[test]
fn the_table_of_converters_is_upstreams_and_every_family_is_documented() {
    const PRINT_TABLE: &str = "
import ast, json, sys
for node in ast.parse(open(sys.argv[1]).read()).body:
    if isinstance(node, ast.Assign) and node.targets[0].id == 'LLM_CONVERTERS':
        usual = {'default_max_shape': [768, 768], 'pixel_multiple': 1, 'force_dynamic': False}
        print(json.dumps([[*row[:3], {**usual, **row[3]}] for row in ast.literal_eval(node.value)]))";
    let script = upstream::package().join("python/tools/llm_convert.py");
    let theirs =
        upstream::succeed(upstream::command("python").args(["-c", PRINT_TABLE]).arg(script));
    let ours = CONVERTERS.iter().map(|row| {
        let options = json!({"default_max_shape": row.max_pixels, "pixel_multiple": row.pixel_multiple, "force_dynamic": row.always_dynamic});
        json!([row.model_types, format!("llm.{}", row.class), row.class, options])
    });
    assert_eq!(ours.collect::<Value>(), serde_json::from_str::<Value>(&theirs).unwrap());

    let documented = first_cells("families.md", "Families");
    let documented: BTreeSet<_> = documented.split('`').skip(1).step_by(2).collect();
    let known = Converter::all().flat_map(|row| row.model_types).copied();
    assert_eq!(documented, known.chain(["model_type"]).collect());
}

#[test]
fn a_dry_run_prints_what_upstream_prints() {
    let (project, model) = (Project::new(""), upstream::tiny("qwen3_5"));
    let words = [
        "-m",
        model.to_str().unwrap(),
        "--seq",
        "256",
        "--processor=bm1688",
        "--quantize=bf16",
        "--use_block_with_kv",
        "--dry_run",
    ];
    let theirs = upstream::succeed(
        upstream::command("llm_convert.py").args(words).current_dir(&project.root),
    );
    let ours = project.run(&[&["convert"], &words[..]].concat()).ok().stdout;
    assert_eq!(ours, theirs[theirs.find("===").unwrap()..]);
}

#[test]
fn the_output_folder_is_upstreams() {
    let project = Project::new("");
    Model::tiny("llama").write(project.path("model"));
    let flags = ["--quantize=w4bf16", "--seq_length=128"];
    project.run(&[&["convert", "-m", "model", "-o", "ours"], &flags[..]].concat()).ok();
    let ours = Reference { dir: project.path("ours") };
    let theirs = Reference::of(&project.path("model"), &flags);

    let names = |folder: &Reference| -> BTreeSet<_> {
        let name = |entry: fs::DirEntry| entry.file_name().into_string().unwrap();
        let untimed = |name: String| {
            name.strip_suffix(".bmodel")
                .map_or(name.clone(), |stem| stem[..stem.len() - 15].to_owned())
        };
        fs::read_dir(&folder.dir).unwrap().flatten().map(name).map(untimed).collect()
    };
    assert_eq!(names(&ours), names(&theirs));
    upstream::assert_same_model(&ours.file("bmodel"), &theirs.file("bmodel"));
    upstream::assert_same_files(&ours.dir.join("config"), &theirs.dir.join("config"));
    let log = |folder: &Reference| {
        let text = fs::read_to_string(folder.dir.join("model.log")).unwrap();
        text.lines()
            .filter(|line| !line.starts_with("create time"))
            .map(str::to_owned)
            .collect::<Vec<_>>()
    };
    assert_eq!(log(&ours), log(&theirs));
}
