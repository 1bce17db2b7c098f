//! What observing a task's reads costs.
//!
//! `cargo bench --bench observing`. Each command runs alone and as a task, in turns. The task's
//! figure is that of the whole build, less that of a build with nothing to do, so it also holds
//! what any task costs: its folder, its guard and its stored result.

use std::process::{Command, Stdio};
use std::time::Instant;

use mlkiln_testkit::{Project, upstream};

fn main() {
    let python = upstream::environment().join("bin/python");
    let python = python.to_str().expect("the path is text");
    println!("| command | clock | alone | as a task | added |\n|---|---|---|---|---|");
    compare("true", &["/bin/true"], 51);
    compare("import torch", &[python, "-c", "import torch"], 5);
}

fn compare(name: &str, arguments: &[&str], runs: usize) {
    let project = Project::new(&format!("[task.t]\nrun = {arguments:?}\nenv = ['RUN']"));
    // The first build remembers the files' digests.
    project.build(&[]).ran_only(&["t"]);
    let measure = |run: usize| {
        let mut alone = Command::new(arguments[0]);
        alone.args(&arguments[1..]).env_clear();
        let mut build = project.command(&["build", "-q"]);
        build.env("RUN", run.to_string());
        [time(&mut alone), time(&mut build), time(&mut build)]
    };
    let runs: Vec<_> = (0..runs).map(measure).collect();
    for (index, clock) in ["wall", "processor"].into_iter().enumerate() {
        let [alone, built, idle] = [0, 1, 2].map(|kind| {
            let mut times: Vec<_> = runs.iter().map(|run| run[kind][index]).collect();
            times.sort_by(f64::total_cmp);
            times[times.len() / 2] * 1e3
        });
        let task = built - idle;
        let added = task - alone;
        let share = 100.0 * added / alone;
        println!(
            "| {name} | {clock} | {alone:.1} ms | {task:.1} ms | {added:.1} ms, {share:.0}% |"
        );
    }
}

/// The seconds that `command` takes by the wall clock, and of processor time.
fn time(command: &mut Command) -> [f64; 2] {
    let before = processor_time_of_children();
    let began = Instant::now();
    assert!(command.stdout(Stdio::null()).status().expect("the program exists").success());
    [began.elapsed().as_secs_f64(), processor_time_of_children() - before]
}

fn processor_time_of_children() -> f64 {
    // SAFETY: all zeroes is a valid `rusage`, which the call fills.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    [usage.ru_utime, usage.ru_stime].iter().map(|t| t.tv_sec as f64 + t.tv_usec as f64 / 1e6).sum()
}
