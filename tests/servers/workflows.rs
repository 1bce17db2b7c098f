//! The CI examples in the docs, and the workflow of a release.

use std::process::Command;

use mlkiln_testkit::servers::installed;
use mlkiln_testkit::{Project, binary, repository};

use crate::TASKS;

/// The YAML blocks of docs/ci.md: GitHub's, GitLab's, and GitHub's for private weights.
fn examples() -> Vec<String> {
    let page = std::fs::read_to_string(repository().join("docs/ci.md")).unwrap();
    page.split("```yaml\n")
        .skip(1)
        .map(|rest| rest.split("```").next().unwrap().to_owned())
        .collect()
}

#[test]
fn the_github_workflows_pass_actionlint() {
    let project = Project::new("");
    let release = project.read(repository().join(".github/workflows/release.yml"));
    for example in [&examples()[0], &examples()[2], &release] {
        project.write("build.yml", example);
        let mut actionlint = Command::new(installed("bin/actionlint"));
        let output = actionlint.arg(project.path("build.yml")).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    }
}

#[test]
fn the_commands_of_each_example_let_a_failed_job_resume() {
    assert_eq!(examples().len(), 3);
    for example in examples() {
        let uses_bundle = example.contains("mlkiln-cache.tar");
        let is_ours = |line: &&str| line.contains("mlkiln build") || line.contains("mlkiln cache ");
        let commands = example
            .lines()
            .filter(is_ours)
            .map(|line| line.trim_start_matches([' ', '-']).trim_start_matches("run: "));
        let script = commands.collect::<Vec<_>>().join("\n");
        let (failing, next) = (Project::new(&TASKS.replace("cksum", "false")), Project::new(TASKS));
        let shared = format!("file://{}", failing.outside("shared").display());
        let job = |project: &Project| {
            let mut shell = Command::new("sh");
            shell
                .args(["-c", &script])
                .current_dir(&project.root)
                .env("MLKILN_CACHE_DIR", &project.cache)
                .env("MLKILN_REMOTE_CACHE", if uses_bundle { "" } else { &shared })
                .env("BASE", "HEAD");
            shell
                .env_remove("GITHUB_STEP_SUMMARY")
                .env("PATH", format!("{}:/usr/bin:/bin", binary().parent().unwrap().display()));
            String::from_utf8(shell.output().unwrap().stderr).unwrap()
        };
        failing.commit();
        next.commit();
        assert!(job(&failing).contains("1 ran, 1 failed"));
        if uses_bundle {
            std::fs::rename(failing.path("mlkiln-cache.tar"), next.path("mlkiln-cache.tar"))
                .unwrap();
        }
        let said = job(&next);
        assert!(said.contains(if uses_bundle { "1 ran, 1 cached" } else { "1 ran, 1 downloaded" }));
        assert!(said.contains("no target differs"), "{said}");
    }
}
