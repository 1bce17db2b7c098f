//! A month in the life of examples/team, as docs/team.md tells it, with real git.

use std::fs;
use std::process::Command;

use mlkiln_testkit::upstream::succeed;
use mlkiln_testkit::{Project, files_below, repository};
use serde_json::{Value, json};

const DEVICES: [&str; 3] = ["gateway", "camera", "doorbell"];

fn release(device: &str) -> String {
    format!("out/release.DEVICE-{device}/release-{device}.tar.gz")
}

fn releases(project: &Project) -> [Vec<u8>; 3] {
    DEVICES.map(|device| fs::read(project.path(release(device))).unwrap())
}

fn names(targets: &Value) -> Vec<&str> {
    targets.as_object().unwrap().keys().map(String::as_str).collect()
}

fn cache_bytes(project: &Project) -> u64 {
    project.run(&["cache", "stats", "--json"]).ok().json()["bytes"].as_u64().unwrap()
}

#[test]
fn a_month_of_releases() {
    let first = Project::new("");
    let example = repository().join("examples/team");
    for file in files_below(&example).iter().filter(|file| !file.starts_with(example.join("out"))) {
        first.write(file.strip_prefix(&example).unwrap(), fs::read(file).unwrap());
    }
    let first_commit = first.commit();
    let shared = format!("--remote-cache=file://{}", first.outside("shared").display());

    // A release for each device. Publishing is asked for by name, and is never skipped.
    let built = first.build(&[&shared]);
    assert_eq!(names(&built.report["targets"]).len(), 10);
    assert_eq!(first.git(&["status", "--porcelain"]), "");
    first.run(&["status", "--exit-code"]).ok();
    let published = first.outside("published");
    fs::create_dir(&published).unwrap();
    let publisher = first.clone().with_env("RELEASES", &published);
    publisher.build(&["publish"]).ran_only(&["publish"]);
    fs::remove_file(published.join("release-camera.tar.gz")).unwrap();
    publisher.build(&["publish"]).ran_only(&["publish"]);
    assert_eq!(files_below(&published).len(), 3);

    // A second clone, built cold and from one model's folder first, has the same releases.
    let second = first.git_clone("second clone");
    let wake = second.build(&["-C", "models/wake"]);
    let expected = ["wake-export", "wake.camera", "wake.doorbell", "wake.gateway"];
    assert_eq!(names(&wake.report["targets"]), expected);
    assert_eq!(second.build(&[]).with_status("downloaded"), [""; 0]);
    assert!(releases(&first) == releases(&second));

    // Whoever unpacks a release can check it, and it holds the very manifests of out/.
    let unpacked = first.outside("unpacked");
    fs::create_dir(&unpacked).unwrap();
    succeed(
        Command::new("tar").arg("xzf").arg(first.path(release("camera"))).current_dir(&unpacked),
    );
    for model in ["gray.camera", "wake.camera"] {
        first.run(&["check", &unpacked.join(model).to_string_lossy()]).ok();
        let manifest = format!("{model}/mlkiln-manifest.json");
        let delivered = first.read(format!("out/{manifest}"));
        assert_eq!(fs::read_to_string(unpacked.join(manifest)).unwrap(), delivered);
    }

    // A pull request, reviewed in a fresh clone and then built by CI.
    second.git(&["switch", "-q", "-c", "retrain"]);
    second.edit("models/wake/weights.txt", "1.25", "1.5");
    second.edit("models/gray/Build.toml", "-Os", "-O1");
    second.commit();
    let ci = second.git_clone("ci");
    let review = ci.run(&["plan", "--base", "main", "--json"]).ok().json();
    let targets = &review["targets"];
    assert_eq!(review["unchanged"], 2, "{review:#}");
    assert_eq!(targets["wake-export"]["inputs"][0]["name"], "models/wake/weights.txt");
    let flags = json!([{"name": "flags", "base": ["-Os"], "head": ["-O1"]}]);
    assert_eq!(targets["gray.camera"]["settings"], flags);
    assert_eq!(targets["release.DEVICE-camera"]["through"], json!(["gray.camera", "wake.camera"]));
    ci.build(&[&shared, "--base", "main", "--summary", "summary.md"]);
    for side in [&first, &ci] {
        let hash = blake3::hash(&fs::read(side.path(release("camera"))).unwrap());
        assert!(ci.read("summary.md").contains(&format!(" bytes, `{hash}`")));
    }

    // After a branch switch nothing has to run, and yet out/ is the other branch's.
    second.build(&[]);
    second.git(&["switch", "-q", "main"]);
    second.run(&["status", "--exit-code"]).exits(1).says("stale  release.DEVICE-gateway");
    second.run(&["plan"]).ok().says("8 targets to deliver");
    let [outs, other] = [&second, &first].map(|it| it.path("out").display().to_string());
    second.run(&["diff", &other, &outs]).ok().says("out/wake.camera changed");
    second.build(&[]).ran_only(&[]);
    second.run(&["status", "--exit-code"]).ok();
    assert!(releases(&first) == releases(&second));

    // A renamed variant leaves its folders behind.
    for file in ["Build.toml", "models/gray/Build.toml", "models/wake/Build.toml"] {
        first.edit(file, "doorbell", "bell");
    }
    first.build(&[]);
    first.run(&["status", "--exit-code"]).exits(1).says("leftover  gray.doorbell");
    first.run(&["clean", "--stale"]).ok();
    first.run(&["status", "--exit-code"]).ok();
    assert!(!first.path("out/wake.doorbell").exists() && first.path("out/wake.bell").exists());

    // A file comes back from the field, to a machine that has built nothing.
    let sent = first.outside("from a customer.bin");
    fs::copy(unpacked.join("wake.camera/libwake.camera.a"), &sent).unwrap();
    let support = first.git_clone("support");
    let sent = sent.to_string_lossy();
    support.run(&["which", &sent]).exits(1);
    support
        .run(&["which", &sent, &shared])
        .ok()
        .says("wake.camera")
        .says("-Os")
        .says(&first_commit);

    // The disk is freed of all that the project does not need.
    let before = cache_bytes(&second);
    second.run(&["cache", "gc", "--keep", ".", "--dry-run"]).ok().says("would remove");
    assert_eq!(cache_bytes(&second), before);
    second.run(&["cache", "gc", "--keep", "."]).ok();
    assert!(cache_bytes(&second) < before);
    second.run(&["clean"]).ok();
    second.build(&[]).ran_only(&[]);
}
