//! A no-op build of many tasks, beside ninja's on the same graph.
//!
//! `cargo bench --bench noop [-- SMALL LARGE]`; the sizes default to 10,000 and 100,000. Each task
//! copies a file of its own, and nine in ten also read the output of the task before them. The
//! built projects are kept between runs, since the first build takes minutes.
//!
//! A second table times `mlkiln plan` on other shapes of project at two sizes. Ten times the work
//! should take about ten times as long.

use std::fmt::Write;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use mlkiln_testkit::{Project, dev_dir};

const RUNS: usize = 15;

/// A shape of project: its name, its smaller size, and what writes it at a size.
type Shape = (&'static str, usize, fn(usize) -> Project);

const SHAPES: [Shape; 5] = [
    ("tasks with a glob over other targets", 1000, globs_over_targets),
    ("tasks that each read a file of one output folder", 1000, readers_of_one_folder),
    ("combinations, a tenth of them excluded", 10_000, matrix_with_exclusions),
    ("values of one key in a matrix", 10_000, matrix_of_words),
    ("files in a folder, and a fiftieth as many tasks that read it", 2000, matrix_over_folder),
];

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
    println!("\n| shape | size | plan | at ten times the size | growth |\n|---|---|---|---|---|");
    for (name, size, write) in SHAPES {
        let [small, large] = [size, 10 * size].map(|size| time_plan(&write(size)));
        let growth = large / small;
        println!(
            "| {name} | {size} | {:.0} ms | {:.0} ms | {growth:.1}x |",
            small * 1e3,
            large * 1e3
        );
    }
}

/// The least seconds of three runs of `mlkiln plan`.
fn time_plan(project: &Project) -> f64 {
    let time = |_| {
        let began = Instant::now();
        project.run(&["plan"]).ok();
        began.elapsed().as_secs_f64()
    };
    (0..3).map(time).fold(f64::INFINITY, f64::min)
}

fn globs_over_targets(size: usize) -> Project {
    let pair = |n| {
        format!(
            "[task.make{n}-a]\nrun = 'echo {n} > o'\noutputs = ['o']\n\
             [task.read{n}]\nrun = ':'\ninputs = ['out/make{n}-*/o']\n"
        )
    };
    Project::new(&(0..size).map(pair).collect::<String>())
}

fn readers_of_one_folder(size: usize) -> Project {
    let reader = |n| format!("[task.read{n}]\nrun = ':'\ninputs = ['out/make/d/{n}']\n");
    let readers: String = (1..=size).map(reader).collect();
    let project = Project::new(&format!(
        "[task.make]\nrun = 'mkdir d; cd d; seq {size} | xargs touch'\noutputs = ['d']\n{readers}"
    ));
    project.build(&["make"]);
    project
}

fn matrix_with_exclusions(size: usize) -> Project {
    let rows: Vec<_> = (0..size / 10).collect();
    let rule = |n: &usize| format!("{{ env = {{ A = {n}, B = {} }} }},", n % 10);
    let exclude: String = rows.iter().map(rule).collect();
    let columns: Vec<_> = (0..10).collect();
    Project::new(&format!(
        "[task.t]\nrun = ':'\n[task.t.matrix]\nenv.A = {rows:?}\nenv.B = {columns:?}\nexclude = [{exclude}]"
    ))
}

fn matrix_of_words(size: usize) -> Project {
    let words: Vec<_> = (0..size).map(|n| format!("w{n}")).collect();
    Project::new(&format!("[task.t]\nrun = ':'\n[task.t.matrix]\nenv.A = {words:?}"))
}

fn matrix_over_folder(size: usize) -> Project {
    let values: Vec<_> = (0..size / 50).collect();
    let project = Project::new(&format!(
        "[task.t]\nrun = ':'\ninputs = ['data']\n[task.t.matrix]\nenv.A = {values:?}"
    ));
    (0..size).for_each(|n| project.write(format!("data/{n}"), n.to_string()));
    project
}

/// The median seconds of mlkiln, of ninja, and of mlkiln with `--report`, run in turns.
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
