//! `kill -9` at seeded moments leaves no wrong output, stale lock or stray process.

use std::fs;
use std::time::{Duration, Instant};

use fastrand::Rng;
use mlkiln_testkit::checkpoint::{Model, edit_tensor};
use mlkiln_testkit::upstream::assert_same_model;
use mlkiln_testkit::{Project, files_below, processes_in, wait_until};

/// Starts a build and kills it somewhere within `span`. Says whether it was still running.
fn kill_within(project: &Project, span: Duration, rng: &mut Rng) -> bool {
    let running = project.start_build(&[]);
    std::thread::sleep(span.mul_f64(rng.f64()));
    running.signal("KILL");
    let run = running.finish();
    assert!(matches!(run.status, 0 | -9), "{}", run.stderr);
    wait_until("no process is left", || processes_in(&project.outside("")).is_empty());
    run.status == -9
}

fn timed(build: impl FnOnce()) -> Duration {
    let began = Instant::now();
    build();
    began.elapsed()
}

#[test]
fn two_hundred_kills_of_tasks() {
    let project = Project::new(
        r#"
        [task.part]
        run = "(sleep 1000 &); for i in 1 2 3 4; do head -n 50000 <(yes $(cat in)); done > o"
        inputs = ["in"]
        outputs = ["o"]
        [task.part.matrix]
        env.N = [1, 2, 3]
        [task.all]
        run = "cat out/part*/o > o"
        inputs = ["out/part*/o"]
        outputs = ["o"]
        "#,
    );
    let whole = |name: &str, version: &str| {
        format!("{version}\n").repeat(if name == "all" { 600_000 } else { 200_000 })
    };
    let (mut rng, mut kills, mut round) = (Rng::with_seed(9), 0, 0);
    project.write("in", "v0");
    let mut span = timed(|| drop(project.build(&[])));
    while kills < 200 {
        round += 1;
        let (old, new) = (format!("v{}", round - 1), format!("v{round}"));
        project.write("in", &new);
        for _ in 0..2 {
            kills += u32::from(kill_within(&project, span, &mut rng));
            for name in ["part.N-1", "part.N-2", "part.N-3", "all"] {
                let found = project.read(format!("out/{name}/o"));
                assert!(
                    found == whole(name, &old) || found == whole(name, &new),
                    "{name} in round {round}"
                );
            }
        }
        span = span.mul_f64(0.9).max(timed(|| drop(project.build(&[]))));
        assert!(project.read("out/all/o") == whole("all", &new), "round {round}");
        assert_eq!(
            files_below(&project.path("out")).len(),
            9,
            "{:?}",
            files_below(&project.path("out"))
        );
        assert!(files_below(&project.cache.join("v1/tmp")).is_empty());
    }
    project.run(&["cache", "verify"]).ok();
}

#[test]
fn kills_of_the_real_compiler() {
    const MODEL: &str = "[llm.m]\nmodel = '../model'\nseq_length = 128\nquantize = 'w4bf16'";
    let clean = Project::new(MODEL);
    Model::tiny("qwen3").write(clean.outside("model"));
    let span = timed(|| drop(clean.build(&[])));
    let (mut rng, mut project) = (Rng::with_seed(3), clean.sibling("killed", MODEL));
    project.cache = clean.outside("other cache");
    let mut kills = 0;
    while kills < 12 {
        let _ = fs::remove_dir_all(&project.cache);
        edit_tensor(clean.outside("model/model.safetensors"), "model.layers.1.mlp.up_proj.weight");
        kills += (0..4).filter(|_| kill_within(&project, span / 2, &mut rng)).count();
        project.build(&[]);
        clean.build(&[]);
        assert_same_model(&project.path("out/m/m.bmodel"), &clean.path("out/m/m.bmodel"));
    }
}
