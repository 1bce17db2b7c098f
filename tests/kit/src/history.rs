//! A model test: after any history of a project, a build gives what one from an empty cache gives.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::time::Duration;

use fastrand::Rng;
use serde_json::Value;

use crate::{Project, disturb, files_below};

const MANIFEST: &str = "mlkiln-manifest.json";
const STEPS: usize = 12;

/// Plays the history with this seed, and checks out/ after each step of it.
pub fn play(seed: u64) {
    let mut world = World::new(seed);
    world.project.build(&[]);
    for step in 0..STEPS {
        let event = world.step();
        println!("seed {seed}, step {step}: {event}");
        world.project.build(&[]);
        let fresh = world.checkout(&format!("fresh {step}"));
        fresh.build(&[]);
        for target in world.targets() {
            assert_eq!(folder(&world.project, &target), folder(&fresh, &target), "out/{target}");
        }
    }
}

/// A project, and all that decides what it should build.
struct World {
    rng: Rng,
    project: Project,
    /// The content of the file `in`.
    input: u32,
    /// How many files the generator makes.
    width: u32,
    /// The name of the generator's target.
    generator: String,
    /// Where the link `latest` leads.
    latest: String,
    /// Counts the names that were given out, to keep them apart.
    names: u32,
}

impl World {
    fn new(seed: u64) -> Self {
        let world = Self {
            rng: Rng::with_seed(seed),
            project: Project::new(""),
            input: 0,
            width: 3,
            generator: "gen".into(),
            latest: "out/gen".into(),
            names: 0,
        };
        world.write_sources(&world.project);
        world
    }

    fn targets(&self) -> [String; 4] {
        [self.generator.clone(), "other".into(), "direct".into(), "linked".into()]
    }

    /// Brings the sources of `project` up to date, and leaves alone those that are.
    fn write_sources(&self, project: &Project) {
        let Self { generator, width, .. } = self;
        let build_toml = format!(
            r#"
            [task.{generator}]
            run = "mkdir d; for i in $(seq $WIDTH); do seq 9$i $(cat in) 999999 > d/$i; done; cat in d/* > o"
            inputs = ["in"]
            outputs = ["o", "d"]
            env.WIDTH = {width}
            [task.other]
            run = "rev in > o"
            inputs = ["in"]
            outputs = ["o"]
            [task.direct]
            run = "cksum out/{generator}/d/* > o"
            inputs = ["out/{generator}/d/*"]
            outputs = ["o"]
            [task.linked]
            run = "cksum latest/o > o"
            inputs = ["latest/o"]
            outputs = ["o"]
            "#
        );
        let input = format!("{}\n", 100 + self.input);
        for (path, text) in [("Build.toml", &*build_toml), ("in", &input), ("plain/o", "plain")] {
            if fs::read(project.path(path)).ok().as_deref() != Some(text.as_bytes()) {
                project.write(path, text);
            }
        }
        let _ = fs::remove_file(project.path("latest"));
        symlink(&self.latest, project.path("latest")).expect("a link can be made");
    }

    /// Another checkout of the same sources, with an empty cache.
    fn checkout(&self, name: &str) -> Project {
        let mut project = self.project.sibling(name, "");
        project.cache = project.outside(&format!("cache of {name}"));
        self.write_sources(&project);
        project
    }

    fn new_name(&mut self, stem: &str) -> String {
        self.names += 1;
        format!("{stem}{}", self.names)
    }

    /// Lets one random thing happen, and says what.
    fn step(&mut self) -> String {
        let event = match self.rng.u8(..9) {
            0 => self.edit(),
            1 => {
                self.width = self.rng.u32(1..6);
                format!("{} files", self.width)
            }
            2 => self.rename(),
            3 => {
                let generator = format!("out/{}", self.generator);
                let places = [generator, "out/other".into(), "./plain/../plain".into()];
                self.latest = places[self.rng.usize(..3)].clone();
                format!("latest -> {}", self.latest)
            }
            4 => self.move_project(),
            5 => self.kill(),
            6 => self.race(),
            7 => {
                self.project.cache = self.project.outside(&format!("cache {}", self.rng.u8(..2)));
                self.edit() + " on another cache"
            }
            _ => disturb(&self.project, &mut self.rng),
        };
        self.write_sources(&self.project);
        event
    }

    /// Changes the input, but not its size or its modification time.
    fn edit(&mut self) -> String {
        let path = self.project.path("in");
        let modified = path.metadata().and_then(|found| found.modified()).expect("it has a time");
        self.input = self.rng.u32(..4);
        self.write_sources(&self.project);
        fs::File::open(path).and_then(|file| file.set_modified(modified)).expect("it can be set");
        format!("input {}", self.input)
    }

    /// Renames the generator. Until its readers follow, the folder that it left is no input.
    fn rename(&mut self) -> String {
        let new = self.new_name("gen");
        let old = std::mem::replace(&mut self.generator, new.clone());
        self.project.edit("Build.toml", &format!("[task.{old}]"), &format!("[task.{new}]"));
        self.project.try_build(&[]).exits(2).says(&old);
        self.latest = self.latest.replace(&format!("out/{old}"), &format!("out/{new}"));
        format!("{old} becomes {new}")
    }

    fn move_project(&mut self) -> String {
        let name = self.new_name("moved");
        let root = self.project.outside(&name);
        fs::rename(&self.project.root, &root).expect("a project can be moved");
        self.project.root = root;
        self.width = self.rng.u32(1..6);
        format!("{name}, with {} files", self.width)
    }

    /// An option that makes the generator deliver other files.
    fn other_width(&mut self) -> String {
        format!("--set={}.env.WIDTH={}", self.generator, self.rng.u32(1..30))
    }

    fn kill(&mut self) -> String {
        let option = self.other_width();
        // The second build only delivers, so more of the kills fall into a delivery.
        let began = std::time::Instant::now();
        self.project.build(&[&option]);
        self.project.build(&[]);
        let span = (began.elapsed() / 4).max(Duration::from_millis(5));
        for _ in 0..3 {
            let running = self.project.start_build(&[&option]);
            std::thread::sleep(span.mul_f64(self.rng.f64()));
            running.signal("KILL");
            let run = running.finish();
            assert!(matches!(run.status, 0 | -9), "{}", run.stderr);
            self.assert_folders_agree_with_manifests();
        }
        format!("kills with {option}")
    }

    /// Runs three builds at once: here, here on another cache, and in a checkout whose out/ is ours.
    fn race(&mut self) -> String {
        let name = self.new_name("twin");
        let mut twin = self.checkout(&name);
        fs::create_dir_all(self.project.path("out")).expect("out/ can be made");
        symlink(self.project.path("out"), twin.path("out")).expect("a link can be made");
        let mut here = self.project.clone();
        if self.rng.bool() {
            here.cache = twin.cache.clone();
        } else {
            twin.cache = here.cache.clone();
        }
        let options = [(); 3].map(|()| self.other_width());
        let builds = [&self.project, &here, &twin].into_iter().zip(&options);
        let running: Vec<_> =
            builds.map(|(project, option)| project.start_build(&[option])).collect();
        running.into_iter().for_each(|build| drop(build.finish().ok()));
        self.assert_folders_agree_with_manifests();
        format!("a race of {options:?}")
    }

    fn assert_folders_agree_with_manifests(&self) {
        for target in self.targets() {
            let mut found = folder(&self.project, &target);
            found.remove(MANIFEST).expect("a delivered folder has a manifest");
            let manifest = self.project.read(format!("out/{target}/{MANIFEST}"));
            let manifest: Value = serde_json::from_str(&manifest).expect("a manifest is JSON");
            let listed = manifest["outputs"].as_object().expect("it lists outputs").iter();
            let listed: Vec<_> =
                listed.map(|(path, file)| (path, file["blake3"].as_str())).collect();
            let found: Vec<_> = found.iter().map(|(path, file)| (path, Some(&*file.0))).collect();
            assert_eq!(found, listed, "out/{target}");
        }
    }
}

/// The digest and the executable bit of each file in the folder of `target`.
fn folder(project: &Project, target: &str) -> BTreeMap<String, (String, bool)> {
    let root = project.path("out").join(target);
    let describe = |file: &Path| -> std::io::Result<_> {
        let name = file.strip_prefix(&root).expect("it lies below").display().to_string();
        let executable = file.metadata()?.permissions().mode() & 0o100 != 0;
        Ok((name, (blake3::hash(&fs::read(file)?).to_string(), executable)))
    };
    files_below(&root).iter().map(|file| describe(file).expect("a file can be read")).collect()
}
