//! One task for all devices: variables in paths, globs as outputs, and which targets a build takes.

use std::fs;

use mlkiln_testkit::Project;

const PACK: &str = "
[task.chat]
abstract = true
run = 'echo $DEVICE > o'
outputs = ['o']
variant.a.env.DEVICE = 'a'
variant.b.env.DEVICE = 'b'
[task.pack]
run = 'cp out/chat.$DEVICE/o $DEVICE.bin'
inputs = ['out/chat.${DEVICE}/o']
outputs = ['${DEVICE}.bin']
matrix.env.DEVICE = ['a', 'b']";

#[test]
fn a_variable_in_a_path_is_the_tasks_own() {
    let project = Project::new(PACK);
    project.build(&["pack.DEVICE-b"]).ran_only(&["chat.b", "pack.DEVICE-b"]);
    assert_eq!(project.read("out/pack.DEVICE-b/b.bin"), "b\n");
    project.build(&[]).ran_only(&["chat.a", "pack.DEVICE-a"]);

    project.edit("Build.toml", "matrix.env.DEVICE = ['a', 'b']", "");
    let caller = project.clone().with_env("DEVICE", "a");
    caller.try_build(&["pack"]).exits(2).says("`${DEVICE}` is not set");
    caller.build(&["pack", "--set", "pack.env=['DEV*']"]);
    assert_eq!(project.read("out/pack/a.bin"), "a\n");
    project.build(&["chat"]).ran_only(&[]);
    project.edit("Build.toml", "${DEVICE}/o", "${DEVICE/o");
    project.try_build(&["pack"]).exits(2).says("not closed");
}

#[test]
fn an_abstract_table_needs_variants() {
    let project = Project::new("[task.a]\nrun = ':'\nabstract = true");
    project.try_build(&[]).exits(2).says("has no variants");
}

#[test]
fn a_glob_takes_what_the_task_wrote() {
    let project = Project::new(
        "[task.a]
        run = 'echo 1 > v1.txt; echo 2 > dist/x.whl; echo 3 > dist/x.log; echo $KEY > key.bin'
        inputs = ['in.txt']
        outputs = ['*.txt', 'dist/*.whl']
        secrets = ['KEY']
        [task.b]
        run = 'cat out/a/dist/x.whl > o'
        inputs = ['out/a/dist/x.whl']
        outputs = ['o']",
    )
    .with_env("KEY", "a long secret");
    project.write("in.txt", "input");
    let outputs = &project.build(&[]).report["targets"]["a"]["outputs"];
    assert_eq!(*outputs, serde_json::json!(["out/a/dist/x.whl", "out/a/v1.txt"]));
    assert_eq!(project.read("out/b/o"), "2\n");
    project
        .try_build(&["--set", "a.outputs=['*.zip', 'dist/*.whl']"])
        .exits(1)
        .says("matches `*.zip`");
    project
        .try_build(&["--set", "a.outputs=['*.bin', 'dist/*.whl']"])
        .exits(1)
        .says("the secret KEY");
}

#[test]
fn an_uncached_task_runs_once_in_each_build_and_is_not_shared() {
    let project = Project::new(
        "[task.stamp]\nrun = 'echo same > o'\noutputs = ['o']\ncache = false
        [task.after]\nrun = 'cp out/stamp/o p'\ninputs = ['out/stamp/o']\noutputs = ['p']",
    );
    project.build(&[]).ran_only(&["after", "stamp"]);
    let again = project.build(&["--set", "cache.max_size=1GB"]).ran_only(&["stamp"]);
    assert!(!again.stderr.contains("warning"));
    project.run(&["plan"]).ok().says("cache = false");
    project.run(&["status", "--exit-code"]).ok();
    project.build(&["--set", "stamp.cache=true"]).ran_only(&["stamp"]);
}

#[test]
fn a_bare_build_leaves_out_what_is_no_default_or_is_excluded() {
    let project = Project::new(&format!("{PACK}\n[task.publish]\nrun = 'exit 1'\ndefault = false"));
    let built = project.build(&["--exclude", "chat", "--exclude", "*-b"]);
    built.ran_only(&["chat.a", "pack.DEVICE-a"]);
    assert!(!project.path("out/chat.a").exists());
    project.build(&["pack", "--exclude", "pack"]).ran_only(&[]);
    project.try_build(&["--exclude", "pakc"]).exits(2).says("`pakc`");
    project.run(&["build", "--summary", "publish"]).exits(2).says("is a target");
    project.build(&["*"]);
    project.try_build(&["pub*"]).exits(1);
    project.try_build(&["publish"]).exits(1);
    project.run(&["list"]).ok().says("publish");
}

#[test]
fn an_archive_has_the_same_bytes_again() {
    let project = Project::new(
        "[task.pack]
        run = '''stat -c %Y data data/a > times; echo $SOURCE_DATE_EPOCH >> times
        cp -r data copy; tar czf a.tgz data copy; mkdir x; tar xzf a.tgz -C x; tar tvzf a.tgz > list'''
        inputs = ['data']
        outputs = ['times', 'a.tgz', 'list']",
    );
    ["data/b", "data/a"].iter().for_each(|name| project.write(name, name));
    project.build(&[]);
    assert_eq!(project.read("out/pack/times"), "946684800\n".repeat(3));
    let list = project.read("out/pack/list");
    assert!(
        list.lines().all(|line| line.contains(" 2000-01-01 ") || line.contains(" 1999-12-31 "))
    );
    let first = fs::read(project.path("out/pack/a.tgz")).unwrap();
    fs::remove_dir_all(&project.cache).unwrap();
    project.build(&[]).ran_only(&["pack"]);
    assert_eq!(fs::read(project.path("out/pack/a.tgz")).unwrap(), first);
}

#[test]
fn a_variable_of_a_variant_or_a_matrix_joins_a_list_of_variables() {
    let project = Project::new(
        "[task.t]
        run = 'echo $A $B $PASSED > o'
        outputs = ['o']
        env = ['A=1', 'B=base', 'PASSED']
        matrix.env.B = [2]
        variant.v.env.B = 'own'",
    );
    project.clone().with_env("PASSED", "p").build(&["--set", "t.v.env.A=3"]);
    assert_eq!(project.read("out/t.B-2/o"), "1 2 p\n");
    assert_eq!(project.read("out/t.v/o"), "3 own p\n");
}
