//! A task that trains with torch, from a virtual environment.

use mlkiln_testkit::Project;
use mlkiln_testkit::upstream::{self, succeed};

const BUILD: &str =
    "[task.train]\nrun = 'python train.py'\ninputs = ['train.py']\noutputs = ['weight.txt']";

const TRAIN: &str = "
import torch, schedule
torch.manual_seed(0)
layer = torch.nn.Linear(1, 1)
for _ in range(schedule.STEPS):
    (layer(torch.ones(1)) - 3).square().sum().backward()
    layer.weight.data -= 0.1 * layer.weight.grad
    layer.zero_grad()
open('weight.txt', 'w').write(str(layer.weight.item()))
";

const SITE: &str = ".venv/lib/python3.10/site-packages";

/// A checkout with a cache and a virtual environment of its own, which sees upstream's torch.
fn machine(base: &Project, name: &str) -> Project {
    let mut project = base.sibling(name, BUILD);
    project.cache = base.outside(&format!("{name}-cache"));
    succeed(
        upstream::command("python")
            .args(["-m", "venv", "--without-pip"])
            .arg(project.path(".venv")),
    );
    let torch = upstream::environment().join("lib/python3.10/site-packages");
    project.write(format!("{SITE}/torch.pth"), torch.to_str().unwrap());
    project.write(format!("{SITE}/schedule.py"), "STEPS = 2\n");
    project.write("train.py", TRAIN);
    let path = format!("{}:/usr/bin:/bin", project.path(".venv/bin").display());
    let remote = format!("file://{}", base.outside("remote").display());
    project.with_env("PATH", path).with_env("MLKILN_REMOTE_CACHE", remote)
}

#[test]
fn it_is_cached_and_shared_until_a_module_of_the_environment_is_edited() {
    let base = Project::new("");
    let first = machine(&base, "first");
    first.build(&[]).ran_only(&["train"]);
    first.build(&[]).ran_only(&[]);

    let second = machine(&base, "second");
    assert_eq!(second.build(&[]).with_status("downloaded"), ["train"]);
    assert_eq!(second.read("out/train/weight.txt"), first.read("out/train/weight.txt"));
    second.write(format!("{SITE}/schedule.py"), "STEPS = 30\n");
    second.build(&[]).ran_only(&["train"]);
    assert_ne!(second.read("out/train/weight.txt"), first.read("out/train/weight.txt"));
}
