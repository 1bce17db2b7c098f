//! What takes the disk, and freeing it: here, and in a shared folder.

use std::path::Path;

use mlkiln_testkit::{Project, files_below};
use serde_json::Value;

const MEGABYTE: u64 = 1_000_000;

/// A task that writes a megabyte which depends on the file `seed`, and a small one.
const BUILD: &str = "
[task.big]
run = '(cat seed; head -c 1000000 /dev/zero) > o'
inputs = ['seed']
outputs = ['o']
[task.small]
run = 'echo small > o'
outputs = ['o']
default = false";

fn build_with(project: &Project, seed: &str, arguments: &[&str]) {
    project.write("seed", seed);
    project.build(&[&["big", "small"], arguments].concat());
}

fn megabytes(usage: &Value) -> u64 {
    usage["bytes"].as_u64().unwrap() / MEGABYTE
}

fn on_disk(folder: &Path) -> u64 {
    files_below(folder).iter().map(|file| file.metadata().unwrap().len()).sum::<u64>() / MEGABYTE
}

#[test]
fn stats_name_projects_and_targets_and_gc_keeps_what_given_projects_need() {
    let first = Project::new(BUILD);
    let second = first.sibling("second", BUILD);
    let third = first.sibling("third", BUILD);
    for (project, seed) in [(&first, "old"), (&first, "new"), (&second, "2"), (&third, "3")] {
        build_with(project, seed, &[]);
    }
    let stats = first.run(&["cache", "stats", "--json"]).ok().json();
    let largest = &stats["projects"][0];
    assert_eq!(largest["folder"], *first.root.to_string_lossy());
    let sizes = [largest, &largest["targets"]["big"], &largest["targets"]["small"]].map(megabytes);
    assert_eq!(sizes, [2, 1, 0]);
    first.run(&["cache", "stats"]).ok().says("third").says("1.0 MB    big");

    let gc = ["cache", "gc", "--json", "--keep", ".", "../second"];
    let foreseen = first.run(&[&gc[..], &["--dry-run"]].concat()).ok().json();
    assert_eq!((megabytes(&foreseen["removed"]), on_disk(&first.cache)), (2, 4));
    second.edit("Build.toml", "['seed']", "['missing']");
    first.run(&gc).exits(2);
    second.edit("Build.toml", "['missing']", "['seed']");
    assert_eq!(first.run(&gc).ok().json(), foreseen);
    assert_eq!(on_disk(&first.cache), 2);
    first.build(&["big", "small"]).ran_only(&[]);
    second.build(&[]).ran_only(&[]);
    third.build(&[]).ran_only(&["big"]);
}

#[test]
fn gc_keeps_the_last_result_of_a_node_that_may_need_it_again() {
    let project = Project::new(
        "[task.prepare]\nrun = 'wc -l < in > o'\ninputs = 'in'\noutputs = 'o'\n\
         [task.train]\nrun = 'touch o'\ninputs = 'out/prepare/o'\noutputs = 'o'\nenv = ['EPOCHS']",
    );
    project.write("in", "a\n");
    let url = format!("file://{}", project.outside("shared").display());
    let trainer = project.clone().with_env("EPOCHS", "3");
    trainer.build(&["--remote-cache", &url]);
    project.run(&["cache", "gc", "--keep", "."]).ok();
    project.write("in", "b\n");
    project.run(&["cache", "gc", "--keep", "."]).ok();

    let mut elsewhere = project.clone();
    elsewhere.cache = project.outside("empty cache");
    let shared_gc = ["cache", "gc", "--keep", ".", "--remote-cache", &url];
    elsewhere.run(&shared_gc).exits(1).says("nothing was removed").says("`train`");
    project.run(&[&shared_gc[..], &["--remote-read-only"]].concat()).exits(2).says("read-only");
    trainer.build(&[]).ran_only(&["prepare"]);
}

#[test]
fn a_look_at_a_shared_cache_leaves_no_result_here_without_its_files() {
    let builder = Project::new(
        "[task.t]\nrun = 'cat \"$AT\" > o'\noutputs = 'o'\nenv = ['AT']\n\
         [task.after]\nrun = 'cat out/t/o out/t/o > o'\ninputs = 'out/t/o'\noutputs = 'o'",
    );
    let builder = builder.clone().with_env("AT", builder.outside("read"));
    let url = format!("file://{}", builder.outside("shared").display());
    for version in ["displaced", "latest"] {
        builder.write("../read", version);
        builder.build(&["--remote-cache", &url]);
    }
    for version in ["displaced", "latest"] {
        builder.write("../read", version);
        let mut looker = builder.clone();
        looker.cache = builder.outside(version);
        let look = |command: &[&str]| looker.run(&[command, &["--remote-cache", &url]].concat());
        assert_eq!(look(&["plan", "--json"]).ok().json()["would_run"], 0);
        for command in [&["status"][..], &["explain"], &["cache", "gc", "--keep", ".", "--dry-run"]]
        {
            look(command).ok();
        }
        assert_eq!(looker.run(&["cache", "verify", "--json"]).ok().json()["incomplete"], 0);
        assert_eq!(looker.run(&["plan", "--json"]).ok().json()["would_run"], 1);
    }
}

#[test]
fn evict_frees_what_no_other_result_names() {
    let project = Project::new(&format!(
        "{BUILD}\n[task.copy]\nrun = 'cp out/big/o o'\ninputs = 'out/big/o'\noutputs = 'o'"
    ));
    build_with(&project, "1", &["copy"]);
    let shared = project.run(&["cache", "evict", "copy", "--json"]).ok().json();
    assert!(shared["freed_bytes"].as_u64().unwrap() < MEGABYTE && on_disk(&project.cache) == 1);
    project.run(&["cache", "evict", "big"]).ok().says("freed 1.0 MB");
    assert_eq!(on_disk(&project.cache), 0);
}

#[test]
fn gc_cleans_the_shared_folder_that_its_flag_names_and_refuses_a_server() {
    let project = Project::new(BUILD);
    let folder = project.outside("shared");
    let url = format!("file://{}", folder.display());
    for seed in ["1", "2", "3"] {
        build_with(&project, seed, &["--remote-cache", &url]);
    }
    project.write("../shared/README", "not the cache's");
    let gc =
        |flags: &[&str]| project.run(&[&["cache", "gc", "--remote-cache", &url], flags].concat());
    gc(&["--max-size", "0", "--dry-run"]).ok().says("would remove 3.0 MB");
    gc(&["--max-size", "2.5MB"]).ok();
    assert_eq!((on_disk(&folder), on_disk(&project.cache)), (2, 3));
    gc(&["--keep", "."]).ok();
    assert_eq!(on_disk(&folder), 1);

    // The variable names a cache to build with, and leaves `gc` to this machine's.
    project
        .clone()
        .with_env("MLKILN_REMOTE_CACHE", &url)
        .run(&["cache", "gc", "--max-size=0"])
        .ok();
    assert_eq!((on_disk(&folder), on_disk(&project.cache)), (1, 0));
    project.run(&["clean"]).ok();
    project.build(&["--remote-cache", &url]).ran_only(&[]);
    gc(&["--max-size", "0"]).ok();
    assert_eq!(files_below(&folder), [folder.join("README")]);

    let server =
        mlkiln_testkit::http::HttpServer::start(|_| mlkiln_testkit::http::Response::new(404, ""));
    let refused = project.run(&["cache", "gc", "--max-size=0", "--remote-cache", &server.url()]);
    refused.exits(2).says("is no folder");
    assert!(server.take_requests().is_empty() && on_disk(&project.cache) == 1);
}
