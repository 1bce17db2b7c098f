//! The values of `secrets`, and of variables that are passed on, stay out of what mlkiln stores.

use std::fs;

use mlkiln_testkit::{Project, files_below};
use serde_json::Value;

const VALUE: &str = "hunter2-4f9a8b7c6d5e";

/// A project whose task gets `TOKEN` by way of `key`.
fn project_with(key: &str, run: &str) -> Project {
    let toml = format!("[task.t]\nrun = '{run}'\noutputs = ['o']\n{key} = ['TOKEN']");
    Project::new(&toml).with_env("TOKEN", VALUE)
}

#[test]
fn a_secret_is_passed_and_in_no_key() {
    for item in ["TOKEN", "TOK*"] {
        let project = project_with("secrets", "echo ${#TOKEN} > o");
        project.edit("Build.toml", "['TOKEN']", &format!("['{item}']\nenv = ['TO*N']"));
        project.build(&[]);
        assert_eq!(project.read("out/t/o"), "20\n");
        project.with_env("TOKEN", "rotated-0123456789").build(&[]).ran_only(&[]);
    }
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

#[test]
fn a_value_is_in_nothing_that_is_kept_or_sent() {
    for key in ["env", "secrets"] {
        let project = project_with(key, "set -x; echo \"using $TOKEN\"; touch o");
        let failing = format!(
            "[task.bad]\nrun = 'set -x; echo $TOKEN | tee left; exit 3'\n{key} = ['TOKEN']"
        );
        project.write("Build.toml", format!("{}\n{failing}", project.read("Build.toml")));
        let remote = format!("file://{}", project.outside("remote").display());
        let flags = ["-v", "--keep-going", "--keep-failed", "--timings", "--summary", "page.md"];
        let build = project.try_build(&[&flags[..], &["--remote-cache", &remote]].concat());
        let build = build.exits(1).ran_only(&["t"]);
        project.run(&["cache", "export", "bundle.tar", "t"]).ok();
        let log = project.run(&["log", "t"]).ok().says("using ***");
        assert!(!(build.stderr + &log.stdout).contains(VALUE), "{key}");

        let files = files_below(&project.outside(""));
        for kept in [
            "my cachè/",
            "remote/",
            "bundle.tar",
            "page.md",
            "report.json",
            "repeat.sh",
            "manifest",
        ] {
            assert!(files.iter().any(|file| file.to_string_lossy().contains(kept)), "{kept}");
        }
        for file in files {
            let text = String::from_utf8_lossy(&fs::read(&file).unwrap()).into_owned();
            assert!(!text.contains(VALUE), "{key}: {file:?}");
        }

        // The stores may hold a log in another encoding, so it is read back from each.
        for source in ["remote", "bundle"] {
            let mut other = project.sibling(&format!("{source} user"), &project.read("Build.toml"));
            other.cache = project.outside(&format!("{source} cache"));
            if source == "remote" {
                other.build(&["t", "--remote-cache", &remote]).ran_only(&[]);
                other.env.push(("MLKILN_REMOTE_CACHE".into(), Some(remote.clone())));
            } else {
                other.run(&["cache", "import", project.path("bundle.tar").to_str().unwrap()]).ok();
                other.build(&["t"]).ran_only(&[]);
            }
            assert!(!other.run(&["log", "t"]).ok().says("using ***").stdout.contains(VALUE));
        }
    }
}

#[test]
fn an_output_that_holds_a_secret_fails_the_task() {
    let project = project_with("secrets", "echo \"key: $TOKEN\" > o");
    project.try_build(&[]).exits(1).says("the secret TOKEN");
    assert!(!project.path("out/t").exists());
    project.edit("Build.toml", "secrets", "env");
    project.build(&[]);
}

#[test]
fn a_manifest_names_no_path_that_only_the_machine_or_a_variable_gave() {
    let project = project_with("env", "cat \"$TOKEN\" > o");
    let [given, written] = [VALUE, "written"].map(|name| project.outside(name));
    let task = format!("[task.u]\nrun = 'cat /etc/fstab || :'\ninputs = [{written:?}]\n[task.t]");
    project.edit("Build.toml", "[task.t]", &task);
    [&given, &written].iter().for_each(|file| project.write(file, "x"));
    let project = project.with_env("TOKEN", &given);
    project.build(&[]);
    assert!(!project.read("out/t/mlkiln-manifest.json").contains(VALUE));
    let manifest: Value =
        serde_json::from_str(&project.read("out/u/mlkiln-manifest.json")).unwrap();
    let labels = manifest["nodes"]["task"]["sources"].as_object().unwrap().keys();
    let paths: Vec<_> = labels.filter(|label| label.contains('/')).collect();
    assert_eq!(paths, [&format!("file {}", written.display())]);
}

#[test]
fn a_short_secret_is_masked_and_kept_out_of_outputs_too() {
    let task = "[task.t]\nrun = 'echo $PIN; echo $PIN > o'\nsecrets = ['PIN']\noutputs = ['o']";
    let project = Project::new(task).with_env("PIN", "hunt3r2");
    let run = project.try_build(&["-v"]).exits(1).says("PIN").says("***");
    assert!(!run.stderr.contains("hunt3r2"), "{}", run.stderr);
}
