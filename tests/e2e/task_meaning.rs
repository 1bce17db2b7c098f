//! A task means what the same command means in the project, and fails when any part of it fails.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use mlkiln_testkit::Project;

/// A project whose task `t` has this script and these further keys, and writes `o`.
fn task(run: &str, keys: &str) -> Project {
    Project::new(&format!("[task.t]\nrun = '''{run} '''\noutputs = ['o']\n{keys}"))
}

#[track_caller]
fn built(project: &Project) -> String {
    project.build(&[]);
    project.read("out/t/o")
}

#[test]
fn a_script_stops_at_its_first_failure() {
    for run in [
        "cp missing x; echo done > o",
        "cp missing x\necho done > o",
        "cat missing | sort > o",
        "x=$(cat missing; echo 1); echo $x > o",
        "(cat missing; echo 1) > o",
        "for f in missing /etc/passwd; do cat $f; done > o",
    ] {
        let project = task(run, "");
        project.try_build(&[]).exits(1).says("missing");
        assert!(!project.path("out/t").exists(), "{run}");
    }
}

#[test]
fn a_writer_that_a_closed_pipe_ended_is_explained() {
    let project = task("seq 1000000 | head -1 > o", "");
    project.try_build(&[]).exits(1).says("a pipe whose reader had ended").says("head <(");
    assert_eq!(built(&task("head -1 <(seq 1000000) > o", "")), "1\n");
}

#[test]
fn a_script_for_sh_keeps_its_meaning() {
    let run = r#"{ echo 'a\tb\\'; echo -n c; echo {d,e} $UNSET; false || echo f; } > o"#;
    assert_eq!(built(&task(run, "")), "a\tb\\\nc{d,e}\nf\n");
}

#[test]
fn a_path_in_env_picks_the_program_that_is_keyed() {
    for (folder, keys) in [
        ("../sdk", "env.PATH = 'OUTSIDE/sdk:/usr/bin:/bin'"),
        ("../sdk", "env.PATH = '../sdk:/usr/bin:/bin'"),
        ("sdk", "env.PATH = 'sdk:/usr/bin:/bin'"),
        ("sdk", "env.PATH = '/usr/bin:/bin'\ntools = ['sdk/sort']"),
        ("../sdk", "env.PATH = '/usr/bin:/bin'\ntools = ['OUTSIDE/sdk/sort']"),
        ("sdk", "tools = ['sdk/sort']"),
    ] {
        let project = task("sort /dev/null > o", keys);
        let outside = project.outside("").display().to_string();
        project.write("Build.toml", project.read("Build.toml").replace("OUTSIDE/", &outside));
        for word in ["one", "two"] {
            project.write_script(format!("{folder}/sort"), &format!("echo {word}"));
            assert_eq!(built(&project).trim(), word, "{keys}");
        }
    }
    let project = task("sort /dev/null > o", "env.PATH = 'sdk:$PATH'");
    project.try_build(&[]).exits(2).says("`$PATH` is not expanded");
}

#[test]
fn a_relative_folder_on_path_starts_at_the_project_wherever_mlkiln_runs() {
    let mut project =
        Project::new("[task.t]\nrun = ['sort']\nenv.PATH = 'sdk:/usr/bin'\noutputs = ['o']");
    project.write_script("sdk/sort", "echo own > o");
    project.root = project.path("sdk");
    project.build(&[]);
    assert_eq!(project.read("../out/t/o"), "own\n");
}

/// Makes a virtual environment that has the module `marker`.
fn make_environment(folder: &Path) {
    let made = Command::new("python3").args(["-m", "venv", "--without-pip"]).arg(folder).status();
    assert!(made.unwrap().success());
    let version = fs::read_dir(folder.join("lib")).unwrap().next().unwrap().unwrap().path();
    fs::write(version.join("site-packages/marker.py"), "print('inside')").unwrap();
}

#[test]
fn the_python_of_a_virtual_environment_runs_inside_it() {
    let project = Project::new("");
    let project = project.clone().with_env("HOME", project.outside(""));
    make_environment(&project.path(".venv"));
    make_environment(&project.outside("venv"));
    for keys in [
        "run = '.venv/bin/python -m marker > o'",
        "run = ['.venv/bin/python', '-c', 'import marker; print(\"inside\", file=open(\"o\", \"w\"))']",
        "run = ': && .venv/bin/python -m marker > o'\ninputs = ['.venv/bin/python']",
        "run = 'mkdir d; cd d; ../.venv/bin/python -m marker > ../o'\ntools = ['.venv/bin/python']",
        "run = 'python -m marker > o'\nenv.PATH = '.venv/bin:/usr/bin:/bin'",
        "run = '. .venv/bin/activate; python -m marker > o'\ninputs = ['.venv/bin/activate']",
        "run = '../venv/bin/python -m marker > o'",
        "run = '~/venv/bin/python -m marker > o'",
    ] {
        project.write("Build.toml", format!("[task.t]\noutputs = ['o']\n{keys}"));
        assert_eq!(built(&project), "inside\n", "{keys}");
        project.build(&[]).ran_only(&[]);
    }
}

#[test]
fn an_old_copy_of_an_output_is_no_input() {
    for inputs in [".", "*", "**/*"] {
        let project =
            task("test -e o || cp a o; mkdir d; touch d/new", &format!("inputs = ['{inputs}']"));
        project.edit("Build.toml", "['o']", "['o', 'd']");
        for (file, text) in [("a", "new"), ("o", "old"), ("d/old", "")] {
            project.write(file, text);
        }
        assert_eq!(built(&project), "new");
        assert!(!project.path("out/t/d/old").exists());
        project.write("o", "older");
        project.build(&[]).ran_only(&[]);
    }
}

#[test]
fn an_output_that_is_named_as_an_input_is_one() {
    let project = task("echo 2 | tee -a o d/a", "inputs = ['o', 'd/*']");
    project.edit("Build.toml", "['o']", "['o', 'd']");
    project.write("o", "1");
    project.write("d/a", "1");
    assert_eq!(built(&project) + &project.read("out/t/d/a"), "12\n12\n");
}

#[test]
fn a_pattern_in_env_passes_the_variables_that_match() {
    let keys = "env = ['QUANT_*', 'QUANT_BITS=4']";
    let project = task("echo ${QUANT_MODE:-default} $QUANT_BITS $OTHER > o", keys);
    assert_eq!(built(&project), "default 4\n");
    let project = project.with_env("QUANT_MODE", "int8").with_env("QUANT_BITS", "8");
    assert_eq!(built(&project), "int8 4\n");
    project.with_env("OTHER", "1").build(&[]).ran_only(&[]);
}

#[test]
fn brackets_and_braces_in_a_name_stand_for_themselves() {
    for (folder, glob) in [
        ("[v2]", "data/[v2]/*.csv"),
        ("[v2]", "*/[v2]/*.{csv,tsv}"),
        ("{a,b}", "data/{a,b}/*.csv"),
        ("v[2", "data/v[2/*.csv"),
        ("v", "data/[v2]/*.csv"),
    ] {
        let project = task("cat data/*/*.csv > o", &format!("inputs = ['{glob}']"));
        project.write(format!("data/{folder}/a.csv"), "1");
        assert_eq!(built(&project), "1", "{glob}");
    }
}

#[test]
fn a_link_to_nothing_is_named_as_one_unless_it_is_an_editors_lock() {
    for input in ["src/*.c", "src", "src/b.c"] {
        let project = task("cat src/*.c > o", &format!("inputs = ['src/*.c', '{input}']"));
        project.write("src/a.c", "1");
        symlink("someone.1234", project.path("src/.#a.c")).unwrap();
        symlink("gone", project.path("src/b.c")).unwrap();
        project.edit("Build.toml", "'src/*.c', ", "");
        assert_ne!(project.try_build(&[]).says("`src/b.c` is a link to nothing").status, 0);
        project.write("src/gone", "2");
        assert!(built(&project).ends_with('2'));
    }
}

#[test]
fn stars_at_the_end_of_an_output_name_its_folder() {
    for output in ["dist/**", "dist/*", "./dist/**/*"] {
        let project = task("mkdir -p dist/d; echo 1 > dist/d/a", "");
        project.edit("Build.toml", "['o']", &format!("['{output}']"));
        project.build(&[]);
        assert_eq!(project.read("out/t/dist/d/a"), "1\n");
    }
}

#[test]
fn a_folder_leaves_out_git_unless_that_is_named() {
    let project = task("find . -name HEAD > o", "inputs = ['.']");
    project.write(".git/HEAD", "1");
    assert_eq!(built(&project), "");
    project.write(".git/HEAD", "2");
    project.build(&[]).ran_only(&[]);
    project.edit("Build.toml", "['.']", "['.', '.git']");
    assert_eq!(built(&project), "./.git/HEAD\n");
}

#[test]
fn an_input_outside_the_project_is_keyed_and_read_where_it_lies() {
    for (inputs, file) in [
        ("'OUTSIDE/data/x'", "OUTSIDE/data/x"),
        ("'OUTSIDE/data'", "OUTSIDE/data/x"),
        ("'OUTSIDE/d*/x'", "OUTSIDE/data/x"),
        ("'../../data/x'", "../../data/x"),
        ("'../../data', '../../data/x'", "../../data/x"),
        ("'../../d*/*'", "../../data/x"),
        ("'~/data'", "~/data/x"),
    ] {
        let first = Project::new("");
        let outside = first.outside("").display().to_string();
        let toml =
            format!("[task.t]\nrun = 'cat {file} > o'\ninputs = [{inputs}]\noutputs = ['o']");
        let project = first.sibling("deep/project", &toml.replace("OUTSIDE/", &outside));
        let project = project.with_env("HOME", &outside);
        project.write("../../data/x", "one");
        assert_eq!(built(&project), "one", "{inputs}");
        project.build(&[]).ran_only(&[]);
        project.write("../../data/x", "two");
        project.run(&["explain"]).ok().says("data/x changed");
        assert_eq!(built(&project), "two", "{inputs}");
        assert_eq!(fs::read_dir(project.outside("data")).unwrap().count(), 1);
    }
}

#[test]
fn checkouts_with_equal_neighbours_share_results() {
    let toml = "[task.t]\nrun = 'cat ../x > o'\ninputs = ['../x']\noutputs = ['o']";
    let first = Project::new("");
    for (name, ran) in [("a/project", &["t"][..]), ("b/project", &[])] {
        let project = first.sibling(name, toml);
        project.write("../x", "same");
        project.build(&[]).ran_only(ran);
    }
}
