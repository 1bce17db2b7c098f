//! Damage to the cache or to outputs is mended by the build that meets it.

use std::fs;

use fastrand::Rng;
use mlkiln_testkit::{Damage, Project, disturb, files_below};

const CHAIN: &str = r#"
[task.a]
run = "grep -v FAIL a.in > o && ! grep -q FAIL a.in"
inputs = ["a.in"]
outputs = ["o"]
[task.b]
run = "mkdir d; for w in $(cat out/a/o); do cat b.in > d/$w; done"
inputs = ["b.in", "out/a/o"]
outputs = ["d"]
[task.c]
run = "tail out/a/o out/b/d/* c.in > o"
inputs = ["c.in", "out/a/o", "out/b/d"]
outputs = ["o"]
"#;

fn chain() -> Project {
    let project = Project::new(CHAIN);
    for name in ["a", "b", "c"] {
        project.write(format!("{name}.in"), format!("{name}1 {name}2\n"));
    }
    project
}

fn outputs(project: &Project) -> Vec<(std::path::PathBuf, Vec<u8>)> {
    let entry = |file: std::path::PathBuf| {
        (file.strip_prefix(&project.root).unwrap().to_owned(), fs::read(&file).unwrap())
    };
    // An edited .gitignore is the user's, and stays.
    let files = files_below(&project.path("out")).into_iter();
    let files = files.filter(|file| !file.ends_with(".gitignore"));
    files.filter(|file| !file.starts_with(project.path("out/.kept"))).map(entry).collect()
}

#[test]
fn any_missing_cut_or_altered_part_of_the_cache_is_healed() {
    for area in ["blobs", "results", "projects", ""] {
        for damage in Damage::ALL {
            let project = chain();
            project.build(&[]);
            let expected = outputs(&project);
            files_below(&project.cache.join("v1").join(area))
                .iter()
                .for_each(|file| damage.apply(file));
            fs::remove_dir_all(project.path("out")).unwrap();
            let ran = project.build(&[]).ran().len();
            assert_eq!(
                (ran, outputs(&project)),
                (if area == "projects" { 0 } else { 3 }, expected),
                "{area} {damage:?}"
            );
            project.build(&[]).ran_only(&[]);
            project.run(&["cache", "verify"]).ok();
        }
    }
}

#[test]
fn a_producer_that_gives_other_bytes_has_its_dependents_keyed_again() {
    let project = Project::new(
        "[task.noise]\nrun = 'date +%s%N > o'\noutputs = ['o']\n\
         [task.copy]\nrun = 'sed s/^/x/ out/noise/o > o'\ninputs = ['out/noise/o']\noutputs = ['o']",
    );
    project.build(&[]);
    let blobs = files_below(&project.cache.join("v1/blobs"));
    Damage::Altered.apply(
        blobs.iter().find(|blob| project.read(blob) == project.read("out/noise/o")).unwrap(),
    );
    fs::remove_file(project.path("out/noise/o")).unwrap();
    project.build(&[]).ran_only(&["noise", "copy"]);
    assert_eq!(project.read("out/copy/o"), format!("x{}", project.read("out/noise/o")));
}

#[test]
fn an_overwritten_output_is_restored_and_never_reaches_the_cache_or_a_dependent() {
    let project = chain();
    project.build(&[]);
    let expected = outputs(&project);
    for damage in Damage::ALL {
        files_below(&project.path("out")).iter().for_each(|file| damage.apply(file));
        project.build(&[]).ran_only(&[]);
        assert_eq!(outputs(&project), expected, "{damage:?}");
    }
    project.write("out/a/o", "forged");
    project.write("c.in", "new");
    project.build(&["c"]).ran_only(&["c"]);
    assert!(!project.read("out/c/o").contains("forged"));
}

#[test]
fn files_of_an_earlier_delivery_go_and_other_peoples_stay() {
    let project = chain();
    project.build(&[]);
    project.write("out/b/notes.txt", "mine");
    fs::remove_dir_all(&project.cache).unwrap();
    project.write("a.in", "a1");
    project.build(&[]);
    assert!(project.path("out/b/d/a1").exists() && !project.path("out/b/d/a2").exists());
    project.run(&["clean"]).ok();
    assert_eq!(files_below(&project.path("out")), [project.path("out/b/notes.txt")]);
    project.build(&[]).ran_only(&[]);
}

#[test]
fn only_requested_outputs_are_delivered() {
    let project = chain();
    project.build(&["c"]).ran_only(&["a", "b", "c"]);
    assert!(project.path("out/c/o").exists() && !project.path("out/a").exists());
}

#[test]
fn after_any_sequence_of_edits_failures_and_clean_ups_the_result_is_a_clean_builds() {
    for seed in 0..6 {
        let (mut rng, project, mut steps) = (Rng::with_seed(seed), chain(), Vec::new());
        for _ in 0..12 {
            let words = |rng: &mut Rng| format!("w{} w{}\n", rng.u8(..2), rng.u8(..3));
            let target = ["a", "b", "c"][rng.usize(..3)];
            steps.push(match rng.u8(..4) {
                0 => {
                    let damage = disturb(&project, &mut rng);
                    // With both records of a delivery lost, its files count as the user's and stay.
                    if damage.contains("manifest.json") || damage.contains("/deliveries") {
                        project.build(&[]);
                    }
                    damage
                }
                1 => {
                    let before = project.read("a.in");
                    project.write("a.in", before.clone() + "FAIL\n");
                    project.try_build(&[target]).exits(1);
                    project.write("a.in", before);
                    format!("fail {target}")
                }
                _ => {
                    project.write(format!("{target}.in"), words(&mut rng));
                    project.build(&[["a", "b", "c"][rng.usize(..3)]]);
                    format!("edit {target}")
                }
            });
        }
        project.build(&[]);
        let clean = chain();
        ["a.in", "b.in", "c.in"].iter().for_each(|file| clean.write(file, project.read(file)));
        clean.build(&[]);
        assert_eq!(outputs(&project), outputs(&clean), "seed {seed}: {steps:#?}");
    }
}
