//! What a size budget may drop, and whose.

use std::fs::File;
use std::time::Duration;

use mlkiln_testkit::{Project, files_below};

const WHOLE_BUDGET: &str = "MLKILN_CACHE_MAX_SIZE";

/// A task for each of `names`, whose output has `size` bytes.
fn tasks(names: &[&str], size: u32) -> String {
    let task =
        |name| format!("[task.{name}]\nrun = 'printf %{size}s {name} > o'\noutputs = ['o']\n");
    names.iter().map(task).collect()
}

/// Builds, and then makes all in the cache a minute older.
fn build_earlier(project: &Project, targets: &[&str]) {
    project.build(targets);
    for file in files_below(&project.cache) {
        let used = file.metadata().unwrap().modified().unwrap();
        File::open(file).unwrap().set_modified(used - Duration::from_secs(60)).unwrap();
    }
}

#[test]
fn a_projects_budget_drops_only_what_no_other_project_has_used() {
    let own = tasks(&["shared", "old", "new"], 100_000);
    let small = Project::new(&format!("[cache]\nmax_size = '150kB'\n{own}"));
    let other = small.sibling("other", &tasks(&["shared", "theirs"], 100_000));
    build_earlier(&small, &["shared"]);
    build_earlier(&other, &[]);
    build_earlier(&small, &["old"]);
    small.build(&["new"]).says("least recently used");
    small.run(&["cache", "gc"]).ok();
    other.run(&["clean"]).ok();
    other.build(&[]).ran_only(&[]);
    small.build(&[]).ran_only(&["old"]);
}

#[test]
fn the_users_budget_covers_all_projects() {
    let one = Project::new(&tasks(&["a"], 100_000));
    let two = one.sibling("two", &tasks(&["b"], 100_000)).with_env(WHOLE_BUDGET, "150kB");
    build_earlier(&one, &[]);
    two.build(&[]).says("to keep the cache within");
    one.build(&[]).ran_only(&["a"]);
}

#[test]
fn one_result_that_is_larger_than_the_budget_leaves_the_others() {
    let project = Project::new(&(tasks(&["small"], 1000) + &tasks(&["huge"], 500_000)))
        .with_env(WHOLE_BUDGET, "200kB");
    build_earlier(&project, &["small"]);
    build_earlier(&project, &["huge"]);
    project.run(&["cache", "gc"]).ok();
    project.build(&[]).ran_only(&["huge"]);
}

#[test]
fn a_budget_spares_all_that_a_build_with_many_hits_used() {
    // Equal tasks share a key, so that many hits take one run. `last` is looked up after them.
    let like = (0..1100).map(|n| format!("[task.t{n}]\nrun = 'echo > o'\noutputs = ['o']\n"));
    let last = "[task.last]\nrun = 'echo 1 > o'\ninputs = ['out/t*/o']\noutputs = ['o']\n";
    let text = like.collect::<String>() + last;
    let project = Project::new(&text);
    build_earlier(&project, &[]);
    project.write("Build.toml", text + &tasks(&["new"], 10));
    project.clone().with_env(WHOLE_BUDGET, "1").build(&[]).ran_only(&["new"]);
    project.build(&[]).ran_only(&[]);
}
