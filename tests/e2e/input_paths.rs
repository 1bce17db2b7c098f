//! No node takes an input from a delivered folder, under any spelling of its path.

use std::fs;
use std::os::unix::fs::symlink;

use mlkiln_testkit::Project;
use mlkiln_testkit::checkpoint::Model;

const GEN: &str = r#"
[task.gen]
run = "mkdir d; cp in o; cp in d/o; (echo '#!/bin/sh'; echo echo $(cat in)) > tool; chmod +x tool"
inputs = ["in"]
outputs = ["o", "d", "tool"]
"#;

/// A project whose target `use` has `settings`, and stands before `gen` in the file.
fn project_with(settings: &str, links: &[(&str, &str)]) -> Project {
    let project = Project::new("");
    let expand = |text: &str| text.replace("ROOT", project.root.to_str().unwrap());
    project.write("Build.toml", format!("[task.use]\noutputs = ['o']\n{}{GEN}", expand(settings)));
    project.write("in", "one\n");
    project.write("data/own.txt", "");
    for (link, destination) in links {
        symlink(expand(destination), project.path(link)).unwrap();
    }
    project
}

/// `use` gets what `gen` makes of the present input, both before and after anything is in out/.
fn assert_follows_gen(project: &Project) {
    project.build(&["use"]).ran_only(&["gen", "use"]);
    project.write("in", "two\n");
    project.build(&["use"]).ran_only(&["gen", "use"]);
    assert_eq!(project.read("out/use/o"), "two\n");
    project.build(&["gen"]);
    project.build(&["use"]).ran_only(&[]);
    project.write("in", "three\n");
    project.build(&["use"]).ran_only(&["gen", "use"]);
    assert_eq!(project.read("out/use/o"), "three\n");
}

#[test]
fn a_path_that_leads_into_a_targets_folder_depends_on_the_target() {
    type Links = &'static [(&'static str, &'static str)];
    let cases: [(&str, &str, Links); 11] = [
        ("latest/o", "latest/o", &[("latest", "out/gen")]),
        ("latest", "latest/d/o", &[("latest", "ROOT/out/gen")]),
        ("a/o", "a/o", &[("a", "data/b"), ("data/b", "../out/use/../gen/d")]),
        ("file", "file", &[("file", "out/gen/o")]),
        ("ROOT/data/../latest/o", "latest/o", &[("latest", "out/gen")]),
        ("all/gen/o", "all/gen/o", &[("all", "out")]),
        ("all/g*/o", "all/gen/o", &[("all", "out")]),
        ("latest/*/o", "latest/d/o", &[("latest", "out/gen")]),
        ("data", "data/file", &[("data/file", "../out/gen/o")]),
        ("data/*/o", "data/sub/o", &[("data/sub", "../out/gen/d")]),
        (".", "latest/o", &[("latest", "out/gen"), ("mine", "out/use")]),
    ];
    for (input, file, links) in cases {
        println!("the input {input}");
        let project = project_with(&format!("run = 'cp {file} o'\ninputs = ['{input}']"), links);
        if input == "." {
            // The edit of `in` would rerun `use` by itself, so only the content tells.
            project.build(&[]);
            project.write("in", "two\n");
            project.build(&["use"]);
            assert_eq!(project.read("out/use/o"), "two\n");
        } else {
            assert_follows_gen(&project);
        }
    }
}

#[test]
fn the_real_path_of_a_linked_out_folder_depends_on_the_target() {
    for (input, file) in [("real/gen/o", "real/gen/o"), ("ROOT/../real/gen/o", "out/gen/o")] {
        let real = if input.starts_with("ROOT") { "../real" } else { "real" };
        let settings = format!("run = 'cp {file} o'\ninputs = ['{input}']");
        let project = project_with(&settings, &[("out", real)]);
        fs::create_dir(project.path(real)).unwrap();
        assert_follows_gen(&project);
    }
}

#[test]
fn a_program_that_a_target_makes_depends_on_the_target() {
    for settings in [
        "run = 'out/gen/tool > o'",
        "run = 'latest/tool > o'",
        "run = ': && tool > o'\ntools = ['latest/tool']",
    ] {
        assert_follows_gen(&project_with(settings, &[("latest", "out/gen")]));
    }
}

#[test]
fn a_program_that_would_run_from_a_delivered_folder_is_refused() {
    for run in ["tool", "\"ROOT/latest/tool\""] {
        let project = project_with(&format!("run = '{run} > o'"), &[("latest", "out/gen")]);
        let path = format!("{}:/usr/bin:/bin", project.path("latest").display());
        let project = project.with_env("PATH", path);
        project.build(&["gen"]);
        project.try_build(&["use"]).exits(2).says("leads to out/gen");
    }
}

#[test]
fn the_folder_of_a_renamed_target_is_no_input() {
    let links = [("latest", "out/gen"), ("data/file", "../out/gen/o")];
    let project = project_with("run = 'touch o'", &links);
    project.build(&["gen"]);
    let renamed = GEN.replace("task.gen", "task.made");
    let inputs = ["out/gen/o", "out/gen", "out/gen/*", "out/g*/o", "latest/o", "data", "l*/o"];
    let tasks = inputs.map(|input| format!("[task.use]\nrun = ':'\ninputs = ['{input}']"));
    let others = [
        "[task.use]\nrun = 'out/gen/tool'",
        "[task.use]\nrun = ':'\ntools = ['latest/tool']",
        "[c.use]\nmodel = 'latest/o'",
        "[cnn.use]\nmodel = 'out/gen/o'",
        "[llm.use]\nmodel = 'out/gen/d'\nseq_length = 8",
    ];
    for table in tasks.iter().map(String::as_str).chain(others) {
        println!("{table}");
        project.write("Build.toml", format!("{table}\n{renamed}"));
        project.try_build(&["use"]).exits(2).says("no target is named `gen`");
    }
}

#[test]
fn what_the_user_put_under_out_is_an_ordinary_input() {
    let settings = "run = 'cat out/*.txt out/mine/a out/release/o > o'\n\
                    inputs = ['out/*.txt', 'out/mine', 'out/release/o']";
    let project = project_with(settings, &[]);
    project.build(&["gen"]);
    project.write("out/note.txt", "note\n");
    project.write("out/mine/a", "a\n");
    for file in ["o", "mlkiln-manifest.json"] {
        project.write(format!("out/release/{file}"), project.read(format!("out/gen/{file}")));
    }
    project.build(&["use"]).ran_only(&["use"]);
    assert_eq!(project.read("out/use/o"), "note\na\none\n");
}

#[test]
fn another_kind_depends_on_a_target_through_a_link() {
    let project =
        project_with("run = 'touch o'\n[c.m]\nmodel = 'latest/x'", &[("latest", "out/gen")]);
    project.try_build(&["m"]).exits(2).says("`gen` has no output `x`");
}

#[test]
fn a_cycle_through_a_link_in_a_folder_is_named() {
    let project = project_with("run = ':'\ninputs = ['data']", &[("data/file", "../out/gen/o")]);
    project.edit("Build.toml", r#"["in"]"#, r#"["out/use/o"]"#);
    project.try_build(&[]).exits(2).says("cycle: use -> gen -> use");
}

#[test]
fn a_folder_leaves_out_the_outputs_and_the_cache_behind_links() {
    let links = [("out", "data/real"), ("data/to-out", "../out"), ("data/to-cache", "../kept")];
    let mut project = project_with("run = 'ls -A data > o'\ninputs = ['data']", &links);
    fs::create_dir(project.path("data/real")).unwrap();
    fs::create_dir(project.path("data/cache")).unwrap();
    symlink("data/cache", project.path("kept")).unwrap();
    project.cache = project.path("kept");
    project.build(&[]);
    project.build(&[]).ran_only(&[]);
    assert_eq!(project.read("out/use/o"), "own.txt\n");
}

#[test]
fn links_that_loop_are_errors() {
    let project = project_with("run = ':'\ninputs = ['a']", &[("a", "b"), ("b", "a")]);
    project.try_build(&["use"]).exits(2).says("cannot read `a`");
    let project = project_with("run = ':'\ninputs = ['data']", &[("data/up", ".")]);
    let run = project.try_build(&["use"]).says("loop");
    assert_eq!(run.report["ok"], false);
}

#[test]
fn a_link_in_the_folder_of_a_model_is_not_followed_into_a_delivered_one() {
    let llm = "[llm.m]\nmodel = 'model'\nseq_length = 128\nquantize = 'bf16'";
    let project = Project::new(&format!("{GEN}{llm}"));
    project.write("in", "{}");
    Model::tiny("llama").write(project.path("model"));
    project.build(&["gen"]);
    symlink("../out/gen/o", project.path("model/special_tokens_map.json")).unwrap();
    project.try_build(&["m"]).exits(2).says("leads to out/gen");
}
