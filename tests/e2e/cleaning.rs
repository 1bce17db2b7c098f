//! `clean` removes what this project delivered, and nothing else.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use mlkiln_testkit::{Project, files_below};

fn tasks(names: &[&str]) -> String {
    names
        .iter()
        .map(|name| format!("[task.{name}]\nrun = 'echo 1 > o'\noutputs = ['o']\n"))
        .collect()
}

#[test]
fn copies_of_a_delivered_folder_stay() {
    let project = Project::new(&tasks(&["a"]));
    project.build(&[]);
    for (from, to) in [("out/a", "out/release-v1"), ("out/release-v1", "out/a/backup")] {
        let copied = Command::new("cp").args(["-r", from, to]).current_dir(&project.root).status();
        assert!(copied.unwrap().success());
    }
    project.write("out/release-v1/o", "edited");
    project.run(&["clean"]).ok().says("1 output file").says("Kept");
    assert_eq!(project.read("out/release-v1/o"), "edited");
    assert!(!project.path("out/a/o").exists());
    assert_eq!(files_below(&project.path("out")).len(), 4);
}

#[test]
fn a_moved_project_cleans_its_former_targets() {
    let mut project = Project::new(&tasks(&["a", "former"]));
    project.build(&[]);
    fs::rename(&project.root, project.outside("moved")).unwrap();
    project.root = project.outside("moved");
    project.write("Build.toml", tasks(&["a"]));
    project.run(&["clean"]).ok().says("2 output files");
    assert!(!project.path("out").exists());
}

#[test]
fn projects_that_link_to_one_folder_each_clean_their_own() {
    let one = Project::new(&tasks(&["a", "both", "former"]));
    let two = one.sibling("two", &tasks(&["b", "both"]));
    let shared = one.outside("shared");
    fs::create_dir(&shared).unwrap();
    for project in [&one, &two] {
        symlink(&shared, project.path("out")).unwrap();
        project.build(&[]);
    }
    one.write("Build.toml", tasks(&["a", "both"]));
    one.run(&["clean"]).ok().says("2 output files");
    assert!(shared.join("b/o").exists() && shared.join("both/o").exists());
    two.run(&["clean"]).ok().says("2 output files");
    assert_eq!(shared.read_dir().unwrap().count(), 0);
}

#[test]
fn a_project_and_one_that_links_to_its_out_each_clean_their_own() {
    for guest_cleans in [false, true] {
        let host = Project::new(&tasks(&["a"]));
        let guest = host.sibling("guest", &tasks(&["a", "b"]));
        host.build(&[]);
        symlink(host.path("out"), guest.path("out")).unwrap();
        guest.build(&["b"]);
        if guest_cleans { &guest } else { &host }.run(&["clean"]).ok();
        assert_eq!(host.path("out/a/o").exists(), guest_cleans);
        assert_eq!(host.path("out/b/o").exists(), !guest_cleans);
    }
}

#[test]
fn a_link_to_another_projects_target_is_not_followed() {
    let project = Project::new(&tasks(&["a"]));
    let other = project.sibling("other", &tasks(&["b"]));
    project.build(&[]);
    other.build(&[]);
    symlink(other.path("out/b"), project.path("out/b")).unwrap();
    project.run(&["clean"]).ok().says("1 output file");
    assert_eq!(other.read("out/b/o"), "1\n");
}
