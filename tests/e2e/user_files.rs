//! No file of the user's in `out/` is lost, and none that is private is exposed.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use mlkiln_testkit::{Project, files_below};

/// `t` makes the file `o`, and one file in `d` for each word of `names`.
fn project(names: &str) -> Project {
    let project = Project::new(
        "[task.t]\nrun = 'mkdir d; echo made | tee $(sed s,^,d/, names) > o'\n\
         inputs = ['names']\noutputs = ['o', 'd']",
    );
    project.write("names", names);
    project
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o777
}

#[test]
fn a_file_that_was_there_first_and_each_edit_are_kept() {
    let project = project("a");
    project.write("out/t/o", "first");
    project.write("out/t/mlkiln-manifest.json", "notes");
    project.build(&[]).says("out/.kept/t/1/").says("out/t/o");
    project.write("out/t/o", "second");
    project.build(&["-q"]).says("out/.kept/t/2/");
    fs::remove_file(project.path("out/t/o")).unwrap();
    symlink("elsewhere", project.path("out/t/o")).unwrap();
    project.build(&[]);
    project.run(&["clean"]).ok();
    let kept = ["1/o", "1/mlkiln-manifest.json", "2/o"];
    let kept = kept.map(|path| project.read(format!("out/.kept/t/{path}")));
    assert_eq!(kept, ["first", "notes", "second"]);
    assert!(project.path("out/.kept/t/3/o").is_symlink());
}

#[test]
fn an_edited_output_outlives_its_removal_and_a_clean() {
    let project = project("a\nb");
    project.build(&[]);
    project.write("out/t/d/b", "stale");
    project.write("names", "a");
    project.build(&[]).says("out/t/d/b");
    project.write("out/t/d/a", "cleaned");
    project.run(&["clean"]).ok().says("out/.kept/t/2/");
    assert_eq!(project.read("out/.kept/t/1/d/b"), "stale");
    assert_eq!(project.read("out/.kept/t/2/d/a"), "cleaned");
    assert!(!project.path("out/t").exists());
}

#[test]
fn outputs_that_nobody_edited_are_not_kept_even_without_the_cache() {
    let project = project("a\nb");
    project.build(&[]);
    fs::remove_dir_all(&project.cache).unwrap();
    project.edit("Build.toml", "echo made", "echo other");
    project.write("names", "a");
    project.build(&[]);
    project.write("out/t/o", "other\n");
    project.build(&[]);
    project.run(&["clean"]).ok();
    assert!(!project.path("out").exists());
}

#[test]
fn a_stray_file_leaves_an_output_folder_and_one_beside_the_outputs_stays() {
    let project = project("db");
    project.build(&[]);
    for path in ["d/db", "d/db-wal", "notes"] {
        project.write(format!("out/t/{path}"), "mine");
    }
    project.build(&[]);
    assert_eq!(files_below(&project.path("out/.kept/t/1/d")).len(), 2);
    project.write("out/t/d/inner/alone", "mine");
    project.build(&[]).says("out/t/d/inner/alone");
    assert_eq!(project.path("out/t/d").read_dir().unwrap().count(), 1);
    assert_eq!(project.read("out/t/d/db"), "made\n");
    assert_eq!(project.read("out/t/notes"), "mine");
}

#[test]
fn a_private_output_is_delivered_private_also_through_a_shared_cache() {
    let text = "[task.t]\nrun = 'echo x | tee o x > p; chmod 600 o; chmod 700 x'\n\
                outputs = ['o', 'p', 'x']";
    let project = Project::new(text);
    let shared = format!("file://{}", project.outside("shared").display());
    let project = project.with_env("MLKILN_REMOTE_CACHE", shared);
    let mut other = project.sibling("other", text);
    other.cache = project.outside("other cache");
    project.build(&[]);
    other.build(&[]).ran_only(&[]);
    let usual = mode(&project.path("Build.toml"));
    for project in [&project, &other] {
        let modes = ["o", "x", "p"].map(|name| mode(&project.path("out/t").join(name)));
        assert_eq!(modes, [0o600, 0o700, usual]);
    }
    project.edit("Build.toml", "chmod 600 o", "true");
    project.build(&[]);
    assert_eq!(mode(&project.path("out/t/o")), usual);
}

#[test]
fn a_new_cache_is_private() {
    let mut project = project("a");
    project.build(&[]);
    assert_eq!(mode(&project.cache), 0o700);
    project.cache = project.outside("made by hand");
    fs::create_dir(&project.cache).unwrap();
    fs::set_permissions(&project.cache, PermissionsExt::from_mode(0o755)).unwrap();
    project.build(&[]);
    assert_eq!(mode(&project.cache.join("v1")), 0o700);
}
