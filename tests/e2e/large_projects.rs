//! Projects with many targets or files, and files that are too big to read.

use std::process::Command;

use mlkiln_testkit::{Project, Running, binary};

#[test]
fn a_large_folder_is_one_input_that_still_notices_each_change() {
    let project =
        Project::new("[task.t]\nrun = 'cat data/7 > o'\ninputs = ['data']\noutputs = ['o']");
    (0..1001).for_each(|n| project.write(format!("data/{n}"), "old"));
    project.build(&[]);
    project.build(&[]).ran_only(&[]);
    project.write("data/7", "new");
    project.build(&["-v"]).ran_only(&["t"]).says("the content of data changed");
    assert_eq!(project.read("out/t/o"), "new");
    std::fs::rename(project.path("data/8"), project.path("data/8b")).unwrap();
    project.build(&[]).ran_only(&["t"]);
}

#[test]
fn exclusions_may_name_different_keys_in_any_order() {
    let project = Project::new(
        "[task.t]\nrun = ':'\n[task.t.matrix]\nenv.A = [1, 2, 3]\nenv.B = ['x/v', 'y/v', 'z']\n\
         exclude = [{ env.A = 1 }, { env = { B = 'z', A = 2 } }, { env = { A = 3, B = 'x/v' } }]",
    );
    let list = project.run(&["list", "--json"]).ok().json();
    let names: Vec<_> = list["targets"].as_array().unwrap().iter().map(|t| &t["name"]).collect();
    assert_eq!(names, ["t.A-2.B-1", "t.A-2.B-2", "t.A-3.B-2", "t.A-3.B-z"]);
}

#[test]
fn a_file_of_tiny_tables_is_refused_before_it_fills_the_memory() {
    // The TOML parser would take more than 2 GB for these 9 MB.
    let project = Project::new(&format!("a = [{}]", "{b.c.d.e.f.g=1},".repeat(550_000)));
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -d 2000000 && exec \"$0\" list"]).arg(binary());
    limited.current_dir(&project.root).env("MLKILN_CACHE_DIR", &project.cache);
    Running::start(limited, None).finish().exits(2).says("more than the limit of 4000000 keys");
}
