//! A blob above 4 GiB, through each back end. Needs `tools/install-servers` and 22 GB of disk.

use std::fs::File;
use std::os::unix::fs::FileExt;

use mlkiln_testkit::servers::Server;
use mlkiln_testkit::{Project, Running, through};

const SIZE: u64 = (4 << 30) + 12_345;
const MEMORY: u64 = 200_000_000;

/// Marks every megabyte, so that no two chunks are alike and none is spared the trip.
const WRITE: &str = r#"import sys
size = int(sys.argv[1])
with open("o", "wb") as file:
    file.truncate(size)
    for at in range(0, size, 1 << 20):
        file.seek(at)
        file.write(at.to_bytes(8, "little"))
"#;

/// Runs a command, and prints the largest resident size of it and its children.
const MEASURE: &str = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); \
    print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)";

fn machine() -> Project {
    let project = Project::new(&format!(
        "[remote]\nrequired = true\ntimeout = 120\n\
         [task.t]\nrun = ['python3', 'write.py', '{SIZE}']\ninputs = ['write.py']\noutputs = ['o']"
    ));
    project.write("write.py", WRITE);
    project.with_env("PATH", "/usr/bin:/bin")
}

/// Builds, and checks the memory and that the whole blob moved in `direction`.
fn transfer(project: &Project, direction: &str) {
    let report = project.outside("report.json");
    let build = project.command(&["build", "--report", report.to_str().unwrap()]);
    let command = through(&["/usr/bin/python3", "-c", MEASURE], &build);
    let run = Running::start(command, Some(report)).finish().ok().ran_only(&[]);
    let peak: u64 = run.stdout.trim().parse().unwrap();
    println!("{direction} in {} s and {} MB", run.report["seconds"], peak / 1_000_000);
    assert!(peak < MEMORY);
    assert!(run.report["remote"][format!("{direction}_bytes")].as_u64().unwrap() >= SIZE);
}

#[test]
fn a_blob_above_4_gib_goes_up_and_down_in_little_memory() {
    let first = machine();
    first.build(&["--no-remote"]);
    let both_ways = |attach: &dyn Fn(Project) -> Project| {
        transfer(&attach(first.clone()), "uploaded");
        let second = attach(machine());
        transfer(&second, "downloaded");
        let (file, mut mark) = (File::open(second.path("out/t/o")).unwrap(), [0; 8]);
        assert_eq!(file.metadata().unwrap().len(), SIZE);
        for at in (0..SIZE).step_by(1 << 20) {
            file.read_exact_at(&mut mark, at).unwrap();
            assert_eq!(u64::from_le_bytes(mark), at);
        }
    };
    let folder = first.outside("shared");
    both_ways(&|project| {
        project.with_env("MLKILN_REMOTE_CACHE", format!("file://{}", folder.display()))
    });
    std::fs::remove_dir_all(folder).unwrap();
    for start in [Server::webdav, Server::minio, Server::casd] {
        let server = start();
        println!("{}", server.url);
        both_ways(&|project| server.attach(project, "MLKILN_REMOTE_CACHE"));
    }
}
