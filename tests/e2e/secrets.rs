//! The values of `secrets`, and of variables that are passed on, stay out of what mlkiln stores.

use mlkiln_testkit::Project;

const VALUE: &str = "hunter2-4f9a8b7c6d5e";

/// A project whose task gets `TOKEN` by way of `key`.
fn project_with(key: &str, run: &str) -> Project {
    let toml = format!("[task.t]\nrun = '{run}'\noutputs = ['o']\n{key} = ['TOKEN']");
    Project::new(&toml).with_env("TOKEN", VALUE)
}

#[test]
fn a_secret_that_is_not_set_is_named() {
    let mut project = project_with("secrets", "touch o");
    for value in [None, Some(String::new())] {
        project.env.push(("TOKEN".into(), value));
        project.try_build(&[]).exits(2).says("the secret TOKEN is not set").ran_only(&[]);
        project.run(&["plan"]).ok();
    }
}

#[test]
fn nothing_in_a_manifest_depends_on_a_passed_value() {
    for key in ["env", "secrets"] {
        let manifests = [VALUE, "another-0123456789"].map(|value| {
            let project = project_with(key, "touch o").with_env("TOKEN", value);
            project.edit(
                "Build.toml",
                "[task.t]",
                "[task.u]\nrun = ':'\ninputs = ['out/t']\n[task.t]",
            );
            project.build(&[]);
            project.run(&["diff", "t", "out/t"]).ok();
            ["t", "u"].map(|name| project.read(format!("out/{name}/mlkiln-manifest.json")))
        });
        assert_eq!(manifests[0], manifests[1], "{key}");
    }
}
