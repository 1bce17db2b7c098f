//! CI without a server: `cache export`, `cache import`, and the summary for a job's page.

use std::fs;

use mlkiln_testkit::Project;

const TASKS: &str = r#"
[task.large]
run = "seq 100000 > o"
outputs = ["o"]

[task.small]
run = "wc -l < out/large/o > o"
inputs = ["out/large/o"]
outputs = ["o"]

[task.other]
run = "echo other > o"
outputs = ["o"]
"#;

/// The bundle that a whole build of [`TASKS`] gives with these arguments.
fn bundle(arguments: &[&str]) -> Vec<u8> {
    let project = Project::new(TASKS);
    project.build(&[]);
    project.run(&[&["cache", "export", "new folder/b.tar"], arguments].concat()).ok();
    fs::read(project.path("new folder/b.tar")).unwrap()
}

fn machine_with(bundle: &[u8]) -> Project {
    let project = Project::new(TASKS);
    project.write("b.tar", bundle);
    project
}

#[test]
fn a_bundle_holds_what_its_targets_need_and_no_more() {
    let project = machine_with(&bundle(&["small"]));
    project.run(&["cache", "import", "b.tar"]).ok().says("2 results");
    project.build(&[]).ran_only(&["other"]);
}

#[test]
fn under_a_cap_the_outputs_come_first() {
    let bundle = bundle(&["small", "--max-size", "20KB"]);
    assert!(bundle.len() <= 20_000);
    let project = machine_with(&bundle);
    project.run(&["cache", "import", "b.tar"]).ok();
    project.build(&["small"]).ran_only(&[]);
    project.build(&["large"]).ran_only(&["large"]);
    project.run(&["cache", "export", "b.tar", "--max-size", "100"]).exits(1).says("--max-size");
    assert_eq!(fs::read(project.path("b.tar")).unwrap(), bundle);
}

#[test]
fn no_damage_to_a_bundle_reaches_an_output() {
    let whole = bundle(&["small", "other", "--max-size", "20KB"]);
    let filled: Vec<_> = (0..whole.len()).filter(|&at| whole[at] != 0).collect();
    let (mut random, mut refused) = (fastrand::Rng::with_seed(6), 0);
    for round in 0..30 {
        let (mut damaged, at) = (whole.clone(), filled[random.usize(..filled.len())]);
        match round % 3 {
            0 => damaged.truncate(at),
            _ => damaged[at] ^= random.u8(1..),
        }
        let project = machine_with(&damaged);
        let import = project.run(&["cache", "import", "b.tar"]);
        if import.status != 0 {
            import.exits(1).says("b.tar");
            refused += 1;
        }
        project.build(&["small", "other"]);
        assert_eq!(project.read("out/small/o") + &project.read("out/other/o"), "100000\nother\n");
    }
    assert!(refused >= 25, "only {refused} were refused");
}

#[test]
fn a_mistake_in_the_build_file_leaves_the_old_bundle() {
    let good = bundle(&[]);
    let project = machine_with(&good);
    project.run(&["cache", "import", "b.tar"]).ok();
    for mistaken in [
        TASKS.replace("inputs = [\"out/large/o", "inputs = [\"misspelt"),
        TASKS.replace("> o", "> misspelt"),
        TASKS.replace("[task.other]", "[task.other"),
    ] {
        project.write("Build.toml", &mistaken);
        assert_ne!(project.run(&["cache", "export", "b.tar"]).status, 0, "{mistaken}");
        assert!(fs::read(project.path("b.tar")).unwrap() == good, "{mistaken}");
    }
}

#[test]
fn a_failed_build_still_exports_what_finished() {
    let project = machine_with(&bundle(&["other"]));
    project.edit("Build.toml", "wc -l", "exit 1; wc -l");
    project.try_build(&["--keep-going"]).exits(1);
    project.run(&["cache", "export", "b.tar"]).ok().says("2 results");
}

#[test]
fn export_writes_through_links_and_pipes() {
    let project = Project::new(TASKS);
    project.build(&[]);
    project.run(&["cache", "export", "plain.tar"]).ok();
    let plain = fs::read(project.path("plain.tar")).unwrap();

    std::os::unix::fs::symlink("kept/b.tar", project.path("link")).unwrap();
    for _ in ["the link dangles", "it leads to a file"] {
        project.run(&["cache", "export", "link"]).ok();
        assert!(project.path("link").is_symlink());
        assert!(fs::read(project.path("kept/b.tar")).unwrap() == plain);
    }

    let fifo = project.path("fifo");
    assert!(std::process::Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    let reader = std::thread::spawn(move || fs::read(fifo).unwrap());
    project.run(&["cache", "export", "fifo"]).ok();
    assert!(!project.path("fifo").is_file() && reader.join().unwrap() == plain);

    std::os::unix::fs::symlink("/proc/self/fd/1", project.path("stdout")).unwrap();
    assert!(project.command(&["cache", "export", "stdout"]).output().unwrap().stdout == plain);
}

#[test]
fn a_bundle_cut_between_two_entries_is_refused() {
    let whole = bundle(&["other"]);
    for length in (512..whole.len()).step_by(512) {
        let project = machine_with(&whole[..length]);
        project.run(&["cache", "import", "b.tar"]).exits(1).says("b.tar");
    }
}

#[test]
fn import_does_not_bring_back_an_evicted_result() {
    let project = Project::new(TASKS);
    project.build(&[]);
    project.run(&["cache", "export", "b.tar"]).ok();
    project.run(&["cache", "evict", "other"]).ok();
    project.run(&["cache", "import", "b.tar"]).ok();
    project.build(&[]).ran_only(&["other"]);
}

#[test]
fn the_summary_is_appended_and_keeps_a_log_as_text() {
    let project = Project::new("[task.a_b]\nrun = \"echo '``` <b>'; exit 1\"\noutputs = ['o']");
    project.write("page.md", "earlier\n");
    project.clone().with_env("GITHUB_STEP_SUMMARY", "page.md").try_build(&[]).exits(1);
    project.write("Build.toml", TASKS);
    project.build(&["other", "--summary", "page.md"]);
    let page = project.read("page.md");
    for part in [
        "earlier\n### mlkiln failed, built 0 of 1 target",
        "| a\\_b | **not built** | 0 | 0 | 0 | 1 | 0 |",
        "````\n``` <b>\n````",
        "| other | out/other/o | 1 | 0 | 0 | 0 | 0 |",
    ] {
        assert!(page.contains(part), "{part:?} is not in:\n{page}");
    }
}
