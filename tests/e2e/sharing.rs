//! One cache under many builds, and its upkeep.

use std::fs;

use mlkiln_testkit::{Damage, Project, files_below, wait_until};

const COUNTED: &str = r#"
[defaults.task]
outputs = ["o"]
[task.leaf]
run = 'echo $N >> "$AT/runs"; sleep 0.1; echo $N > o'
[task.leaf.matrix]
env.N = [1, 2, 3, 4, 5, 6]
[task.all]
run = 'echo all >> "$AT/runs"; cat out/leaf*/o > o'
inputs = ["out/leaf*/o"]
"#;

#[test]
fn eight_builds_at_once_all_succeed_and_do_each_node_once() {
    for projects in [1, 8] {
        let first = Project::new(COUNTED);
        let at = format!("env.AT={}", first.outside("").display());
        let all: Vec<_> =
            (0..8).map(|n| first.sibling(&format!("p{}", n % projects), COUNTED)).collect();
        let running: Vec<_> =
            all.iter().map(|project| project.start_build(&["--set", &at])).collect();
        let ran: usize = running.into_iter().map(|run| run.finish().ok().ran().len()).sum();
        assert_eq!((ran, first.read("../runs").lines().count()), (7, 7));
        all.iter().for_each(|project| assert_eq!(project.read("out/all/o"), "1\n2\n3\n4\n5\n6\n"));
        assert_eq!(files_below(&all[0].path("out")).len(), 2 * 7 + 1);
    }
}

#[test]
fn a_clean_up_during_a_build_takes_nothing_that_it_uses() {
    let project = Project::new(
        r#"
        [defaults.task]
        outputs = ["o"]
        [task.old]
        run = "echo old > o"
        [task.unused]
        run = "echo unused > o"
        [task.new]
        run = "echo new > o"
        [task.gate]
        run = 'touch o "$AT/started"; until [ -e "$AT/open" ]; do sleep 0.02; done'
        inputs = ["out/old/o", "out/new/o"]
        env = ["AT"]
        [task.end]
        run = "cat out/*/o > o"
        inputs = ["out/old/o", "out/new/o", "out/gate/o"]
        "#,
    );
    let project = project.clone().with_env("AT", project.outside(""));
    project.build(&["old", "unused"]);
    age_cache(&project, 60);
    let running = project.start_build(&["end"]);
    wait_until("the gate is reached", || project.outside("started").exists());
    let collected = project.run(&["cache", "gc", "--max-size", "0", "--json"]).ok().json();
    project.write("../open", "");
    // One result goes, and the entries by which `which` knows the two delivered files.
    assert_eq!(
        (&collected["removed"]["results"], &collected["kept"]["results"]),
        (&3.into(), &2.into())
    );
    assert!(!running.finish().ok().ran_only(&["new", "gate", "end"]).stderr.contains("warning"));
    assert_eq!(project.read("out/end/o"), "new\nold\n");
}

/// Moves every entry's last use into the past.
fn age_cache(project: &Project, seconds: u64) {
    for file in files_below(&project.cache) {
        let used = file.metadata().unwrap().modified().unwrap();
        fs::File::open(file)
            .unwrap()
            .set_modified(used - std::time::Duration::from_secs(seconds))
            .unwrap();
    }
}

const BIG: &str = "[task.t]\nrun = 'printf %0100000d $N > o'\noutputs = ['o']\n[task.t.matrix]\nenv.N = [1, 2, 3]";

#[test]
fn the_budget_drops_the_least_recently_used() {
    let project = Project::new(&format!("[cache]\nmax_size = '250kB'\n{BIG}"));
    for target in ["t.N-1", "t.N-2", "t.N-1"] {
        project.build(&[target]);
        age_cache(&project, 10);
    }
    project.build(&["t.N-3"]).says("least recently used");
    let stats = project.run(&["cache", "stats", "--json"]).ok().json();
    assert_eq!((&stats["blobs"], &stats["project_max_size"]), (&2.into(), &250_000.into()));
    project.run(&["explain"]).ok().says("t.N-2 would run\n    evicted");
    project.build(&[]).ran_only(&["t.N-2"]);
}

#[test]
fn gc_by_age_drops_only_the_old() {
    let project = Project::new(BIG);
    project.build(&[]);
    age_cache(&project, 3 * 86_400);
    project.build(&["t.N-2"]);
    project.run(&["cache", "gc", "--max-age", "2d"]).ok();
    project.build(&[]).ran_only(&["t.N-1", "t.N-3"]);
}

#[test]
fn verify_finds_and_removes_damage() {
    let project = Project::new(BIG);
    project.build(&[]);
    for area in ["v1/blobs", "v1/results"] {
        Damage::Altered.apply(&files_below(&project.cache.join(area))[0]);
    }
    assert_eq!(
        project.run(&["cache", "verify", "--json"]).exits(1).json()["damaged"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
    project.run(&["cache", "verify"]).ok().says("0 damaged");
}

#[test]
fn an_evicted_node_runs_again() {
    let project = Project::new(BIG);
    let key = project.build(&[]).node("t.N-3")["key"].as_str().unwrap().to_owned();
    project.run(&["cache", "evict", "t.N-1", &key]).ok().says("evicted 2 results");
    project.build(&[]).ran_only(&["t.N-1", "t.N-3"]);
    project.run(&["cache", "evict", "t.M-1"]).exits(2).says("did you mean `t.N-1`?");
}

#[test]
fn a_new_folder_remote_and_a_new_bundle_are_private() {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};

    let project = Project::new("[task.t]\nrun = 'echo weights > o'\noutputs = ['o']");
    let mode = |name: &str| project.outside(name).metadata().unwrap().mode() & 0o777;
    let remote = |name: &str| format!("file://{}", project.outside(name).display());
    project.build(&["--remote-cache", &remote("new/remote")]);
    project.run(&["cache", "export", project.outside("bundle").to_str().unwrap()]).ok();
    assert_eq!([mode("new/remote"), mode("bundle")], [0o700, 0o600]);

    std::fs::create_dir(project.outside("team")).unwrap();
    std::fs::set_permissions(project.outside("team"), PermissionsExt::from_mode(0o775)).unwrap();
    project.build(&["--remote-cache", &remote("team")]);
    assert!(mode("team") == 0o775 && project.outside("team/ac").is_dir());
}
