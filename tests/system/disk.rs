//! A full disk: a real one, of two megabytes.

use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::{Project, Run, Running, through};

/// Runs `script`, in which `$0` is mlkiln, with a tiny file system on `$SMALL`.
fn with_small_disk(project: &Project, small: &std::path::Path, script: &str) -> Run {
    std::fs::create_dir_all(small).unwrap();
    let script = format!("mount -t tmpfs -o size=2m none \"$SMALL\" || exit 99\n{script}");
    let mut command = through(&["unshare", "--mount", "sh", "-c", &script], &project.command(&[]));
    command.env("SMALL", small);
    Running::start(command, None).finish()
}

fn tasks(big: &str) -> Project {
    let small = "[task.small]\nrun = 'echo 1 > o'\noutputs = ['o']";
    Project::new(&format!("{small}\n[task.big]\nrun = '{big}'\noutputs = ['o']"))
}

#[test]
fn a_full_cache_gives_a_clear_error_and_stays_usable() {
    // The first fills the disk while it is stored; the second while it runs, and hides that.
    for big in ["head -c 1500000 /dev/zero > o", "head -c 3000000 /dev/zero > o; true"] {
        let project = tasks(big);
        let script = "$0 build small; $0 build; echo status $?; $0 cache verify && $0 build small";
        let run = with_small_disk(&project, &project.cache, script).ok();
        run.says("the disk is full").says("status 1").says("0 damaged").says("(0 ran, 1 cached)");
        assert!(!project.path("out/big").exists());
    }
}

#[test]
fn a_full_output_folder_leaves_no_part_of_a_file() {
    let project = tasks("head -c 3000000 /dev/zero > o");
    let run = with_small_disk(
        &project,
        &project.path("out"),
        "$0 build big; echo status $?; find out -type f",
    );
    assert_eq!(run.says("not enough disk space").stdout, "status 1\n");
    project.build(&["big"]).ran_only(&[]);
}

#[test]
fn a_model_that_cannot_fit_is_refused_before_anything_runs() {
    let project = Project::new("[llm.m]\nmodel = 'model'\nseq_length = 128\nquantize = 'bf16'");
    Model { layers: 8, ..Model::tiny("llama") }.write(project.path("model"));
    let run = with_small_disk(&project, &project.cache, "$0 build")
        .exits(1)
        .says("not enough disk space");
    assert_eq!(run.stderr.lines().count(), 1, "{}", run.stderr);
}

#[test]
fn a_target_folder_on_a_disk_of_its_own_is_delivered_to_and_cleaned() {
    let project = Project::new(
        "[task.t]\nrun = 'mkdir .mlkiln-partial; cp in .mlkiln-partial/$(cat in)'\n\
         inputs = ['in']\noutputs = ['.mlkiln-partial']",
    );
    let script = "set -e; echo a > in; $0 build; echo b > in; touch out/t/mine; $0 build
                  find out/t -type f | LC_ALL=C sort; $0 clean; ls -A out/t";
    assert_eq!(
        with_small_disk(&project, &project.path("out/t"), script).ok().stdout,
        "out/t/.mlkiln-partial/b\nout/t/mine\nout/t/mlkiln-manifest.json\nmine\n"
    );
}

#[test]
fn a_cache_is_shrunk_on_a_disk_without_room_for_one_more_file() {
    let project = tasks("head -c 500000 /dev/zero > o");
    let script = r#"mount -o remount,nr_inodes=200 "$SMALL" && $0 build || exit 98
                    cat /dev/zero > "$SMALL/bytes"; i=0; while touch "$SMALL/$i"; do i=$((i+1)); done
                    $0 cache gc --max-size 0 && echo left: $(find "$SMALL/v1/blobs" -type f) ."#;
    with_small_disk(&project, &project.cache, script).ok().says("removed 50").says("left: .");
}
