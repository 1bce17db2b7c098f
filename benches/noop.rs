//! A no-op build of many tasks, beside ninja's on the same graph.
//!
//! `cargo bench --bench noop [-- SMALL LARGE]`; the sizes default to 10,000 and 100,000. Each task
//! copies a file of its own, and nine in ten also read the output of the task before them. The
//! built projects are kept between runs, since the first build takes minutes.

use std::fmt::Write;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use mlkiln_testkit::{Project, dev_dir};

const RUNS: usize = 15;

fn main() {
    let given: Vec<usize> = std::env::args().filter_map(|argument| argument.parse().ok()).collect();
    let sizes = if given.is_empty() { vec![10_000, 100_000] } else { given };
    println!(
        "| tasks | mlkiln | ninja | mlkiln / ninja | mlkiln / first row | with --report |\n\
         |---|---|---|---|---|---|"
    );
    let mut first = None;
    for size in sizes {
        let [ours, ninja, reported] = measure(size);
        let growth = ours / *first.get_or_insert(ours);
        println!(
            "| {size} | {:.1} ms | {:.1} ms | {:.2}x | {growth:.1}x | {:.2}x ninja |",
            ours * 1e3,
            ninja * 1e3,
            ours / ninja,
            reported / ninja
        );
    }
}

/// The median seconds of mlkiln, of ninja, and of mlkiln made to plan in full, run in turns.
fn measure(size: usize) -> [f64; 3] {
    let project = generate(size);
    let mut ninja = Command::new("ninja");
    ninja.current_dir(&project.root);
    let reported = project.command(&["build", "-q", "--report", "../report.json"]);
    let mut commands = [project.command(&["build", "-q"]), ninja, reported];
    let time = |command: &mut Command| {
        let began = Instant::now();
        let status = command.stdout(Stdio::null()).status().expect("ninja is installed");
        assert!(status.success());
        began.elapsed().as_secs_f64()
    };
    let _first_builds = commands.each_mut().map(time);
    // Digests are remembered only for files that are two seconds old.
    std::thread::sleep(Duration::from_secs(2));
    project.build(&["-q"]).ran_only(&[]);
    let runs: Vec<_> = (0..RUNS).map(|_| commands.each_mut().map(time)).collect();
    [0, 1, 2].map(|tool| {
        let mut times: Vec<_> = runs.iter().map(|run| run[tool]).collect();
        times.sort_by(f64::total_cmp);
        times[RUNS / 2]
    })
}

fn generate(size: usize) -> Project {
    let mut project = Project::new("");
    let kept = dev_dir().join("noop").join(size.to_string());
    (project.root, project.cache) = (kept.join("project"), kept.join("cache"));
    if project.path("build.ninja").exists() {
        return project;
    }
    let (mut toml, mut ninja) =
        (String::new(), "rule copy\n  command = cp $first $out\n".to_owned());
    for n in 0..size {
        let source = format!("src/{}/{n}.txt", n / 1000);
        project.write(&source, n.to_string());
        let before = (n % 10 != 0).then(|| n - 1);
        let ours = before.map(|m| format!(", \"out/t{m}/o\"")).unwrap_or_default();
        let theirs = before.map(|m| format!(" ninja-out/t{m}/o")).unwrap_or_default();
        let _ = writeln!(
            toml,
            "[task.t{n}]\nrun = \"cp {source} o\"\ninputs = [\"{source}\"{ours}]\noutputs = [\"o\"]"
        );
        let _ =
            writeln!(ninja, "build ninja-out/t{n}/o: copy {source}{theirs}\n  first = {source}");
    }
    project.write("Build.toml", toml);
    project.write("build.ninja", ninja);
    project
}
