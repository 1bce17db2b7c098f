//! Builds in a namespace of process ids, as in a container. There mlkiln is the first process, and
//! its parent, group and session have no id.

use mlkiln_testkit::{Project, Run, Running, through};

fn build_in_namespace(project: &Project, options: &[&str]) -> Run {
    let unshare = [&["unshare", "--pid", "--fork"], options].concat();
    Running::start(through(&unshare, &project.command(&["build"])), None).finish()
}

#[test]
fn what_a_command_leaves_behind_is_waited_for_or_ended() {
    let project = Project::new(
        r#"[task.late]
           run = """touch o; sleep 1 | awk 'END { print "late" >> "o" }' &"""
           outputs = ['o']
           [task.daemon]
           run = 'sleep 1000 | setsid cat &'"#,
    );
    let run = build_in_namespace(&project, &["--mount-proc"]).ok();
    let run = run.says("the daemon `cat` was idle");
    assert_eq!(run.stderr.matches("warning").count(), 1, "{}", run.stderr);
    assert_eq!(project.read("out/late/o"), "late\n");
}

#[test]
fn a_task_is_not_observed_through_the_proc_of_another_namespace() {
    let project = Project::new("[task.t]\nrun = 'cat \"$AT/Build.toml\"'\nenv = ['AT']");
    let project = project.clone().with_env("AT", &project.root);
    build_in_namespace(&project, &[]).exits(1).says("/proc does not show");
    build_in_namespace(&project, &["--mount-proc"]).ok();
}
