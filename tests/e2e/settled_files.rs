//! Every change is seen, also once the digests of all files are remembered.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::time::Duration;

use mlkiln_testkit::{Project, files_below};

const BUILD: &str = "
include = ['more/*.toml']

[task.a]
run = 'greet > o'
inputs = ['file', 'link', 'folder', 'glob/**/*.txt']
outputs = ['o']
env = ['WHO']";

const MORE: &str = "[task.b]\nrun = 'cp out/a/o p'\ninputs = ['out/a/o']\noutputs = ['p']";

type Change = fn(&mut Project);

const CHANGES: &[(&str, Change)] = &[
    ("Build.toml", |it| it.edit("Build.toml", "greet >", "greet x >")),
    ("an included file", |it| it.edit("more/b.toml", "cp ", "cp -p ")),
    ("a new file to include", |it| it.write("more/c.toml", "[task.c]\nrun = ':'")),
    ("an input", |it| it.write("file", "2")),
    ("an input's mode", |it| make_executable(it, "file")),
    ("a link's target", |it| relink(it, "link", "other/x.txt")),
    ("a new file in a folder", |it| it.write("folder/inner/new", "")),
    ("a file gone from a folder", |it| fs::remove_file(it.path("folder/inner/x")).unwrap()),
    ("a new empty folder", |it| fs::create_dir(it.path("folder/empty")).unwrap()),
    ("a first match in a folder", |it| it.write("glob/none/x.txt", "")),
    ("a dangling link that now leads to matches", |it| it.write("later/x.txt", "")),
    ("a link to a file that now leads to matches", |it| relink(it, "turning", "other")),
    ("a file named like the glob", |it| it.write("glob/**/*.txt", "")),
    ("the tool", |it| it.write_script("bin/last/greet", "echo hello")),
    ("a tool earlier on PATH", |it| it.write_script("bin/first/greet", "echo hello")),
    ("a file on PATH that becomes a tool", |it| make_executable(it, "bin/middle/greet")),
    ("PATH", |it| *it = with_path(it.clone(), &["other"])),
    ("a variable", |it| *it = it.clone().with_env("WHO", "you")),
    ("an output", |it| it.write("out/b/p", "mine")),
    ("a manifest", |it| fs::remove_file(it.path("out/a/mlkiln-manifest.json")).unwrap()),
    ("an eviction", |it| drop(it.run(&["cache", "evict", "a"]).ok())),
    ("a build with other settings", |it| drop(it.build(&["--set", "b.run=touch p"]))),
];

fn make_executable(project: &Project, file: &str) {
    fs::set_permissions(project.path(file), PermissionsExt::from_mode(0o755)).unwrap();
}

fn relink(project: &Project, link: &str, target: &str) {
    let _ = fs::remove_file(project.path(link));
    symlink(project.path(target), project.path(link)).unwrap();
}

fn with_path(project: Project, folders: &[&str]) -> Project {
    let folders = folders.iter().map(|folder| project.path(folder));
    let path = std::env::join_paths(folders.chain(["/usr/bin".into()])).unwrap();
    project.with_env("PATH", path)
}

fn project() -> Project {
    let project = Project::new(BUILD);
    project.write("more/b.toml", MORE);
    for file in ["file", "folder/inner/x", "glob/x.txt", "glob/none/x", "other/x.txt"] {
        project.write(file, file);
    }
    let links = [("link", "file"), ("turning", "file"), ("glob/a", "later"), ("glob/b", "turning")];
    links.into_iter().for_each(|(link, target)| relink(&project, link, target));
    project.write_script("bin/last/greet", "echo $WHO");
    project.write_script("other/greet", "echo other");
    project.write("bin/middle/greet", "#!/bin/sh\necho middle");
    with_path(project, &["bin/first", "bin/middle", "bin/last"])
}

fn delivered(project: &Project) -> Vec<Vec<u8>> {
    files_below(&project.path("out")).iter().map(|file| fs::read(file).unwrap()).collect()
}

#[test]
fn no_change_hides_behind_remembered_digests() {
    let projects: Vec<_> = CHANGES.iter().map(|_| project()).collect();
    // A file is trusted by its stamp only once it is two seconds old.
    std::thread::sleep(Duration::from_millis(2100));
    for (mut project, (what, change)) in projects.into_iter().zip(CHANGES) {
        project.run(&["build"]).ok().says("2 ran");
        project.run(&["build"]).ok().says("2 targets in").says("(0 ran, 2 cached)");

        change(&mut project);
        let before = delivered(&project);
        let ran = !project.run(&["build"]).ok().stderr.contains("(0 ran");
        let after = delivered(&project);
        assert!(ran || after != before, "{what} changed nothing");
        project.build(&[]).ran_only(&[]);
        assert_eq!(delivered(&project), after, "{what}");
    }
}
