//! A store, the real toolchain, and ways to put faults into it.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use mlkiln_cache::{Content, Digest, Store};
use mlkiln_exec::{Runner, Tool};
use mlkiln_graph::{Graph, History, Input, Node, NodeRef, Options, Status, Visit};
use mlkiln_toolchain::{CMAKE, Installs, Package, TPU_MLIR};
use mlkiln_tpu::{BMODEL, Compiler, Piece};

use crate::modules::Module;

static INSTALLED: LazyLock<[PathBuf; 2]> = LazyLock::new(|| {
    let installs = Installs::at(mlkiln_testkit::toolchain_dir());
    [&TPU_MLIR, &CMAKE]
        .map(|package: &Package| installs.install(package, package.releases[0].version).unwrap())
});

pub struct Rig {
    pub store: Store,
    pub tpu_mlir: Tool,
    pub version: &'static str,
    pub cmake: Tool,
    pub sandbox: bool,
    pub folder: tempfile::TempDir,
}

/// What one build did.
pub struct Built(pub Vec<Visit>);

impl Rig {
    pub fn new() -> Self {
        Self::with_cache("cache")
    }

    pub fn with_cache(name: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&folder.path().join(name)).unwrap();
        let [tpu_mlir, cmake] = &*INSTALLED;
        let tpu_mlir = tool("tpu_mlir", tpu_mlir, "");
        let cmake = tool("cmake", cmake, "");
        Self {
            store,
            tpu_mlir,
            version: TPU_MLIR.releases[0].version,
            cmake,
            sandbox: false,
            folder,
        }
    }

    /// A path of the test's own, which scripts know as `$RIG/NAME`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// How many lines scripts have added to `$RIG/NAME`.
    pub fn lines(&self, name: &str) -> usize {
        fs::read_to_string(self.path(name)).map_or(0, |text| text.lines().count())
    }

    /// Makes `script` the compiler of another toolchain. It can run `$REAL`.
    pub fn wrap_compiler(&mut self, script: &str) {
        self.tpu_mlir = self.wrap("tpu_mlir", &INSTALLED[0], "tpuc-opt", script);
    }

    /// The cmake that builds kernels.
    pub fn wrap_cmake(&mut self, script: &str) {
        self.cmake = self.wrap("cmake", &INSTALLED[1], "cmake", script);
    }

    fn wrap(&self, name: &str, real: &Path, program: &str, script: &str) -> Tool {
        let root = self.path(&Digest::of(script).short());
        fs::create_dir_all(root.join("bin")).unwrap();
        for entry in
            fs::read_dir(real).unwrap().flatten().filter(|entry| entry.file_name() != "bin")
        {
            symlink(entry.path(), root.join(entry.file_name())).unwrap();
        }
        let path = root.join("bin").join(program);
        let real = real.join("bin").join(program);
        let variables = format!("RIG='{}' REAL='{}'", self.folder.path().display(), real.display());
        fs::write(&path, format!("#!/bin/bash\n{variables}\n{script}\n")).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        tool(name, &root, script)
    }

    /// Builds the node that `plan` gives, in a graph of its own.
    pub fn build_with(&self, plan: impl FnOnce(&Graph, &Arc<Compiler>) -> Vec<NodeRef>) -> Built {
        let compiler = Compiler::new(self.tpu_mlir.clone(), self.version, self.cmake.clone());
        let graph = Graph::default();
        let goals = plan(&graph, &Arc::new(compiler.unwrap()));
        let mut runner = Runner::new(self.store.clone());
        runner.sandbox = self.sandbox;
        let history = History::in_folder(&self.path("history"));
        let options = Options { jobs: 2, keep_going: true, ..Options::new(&runner, &history) };
        Built(mlkiln_graph::build(&graph, &goals, &options).visits)
    }

    /// Builds each module as the piece of its name.
    pub fn build(&self, modules: &[&Module], link: bool) -> Built {
        self.build_with(|graph, compiler| {
            modules.iter().map(|module| add(graph, compiler, module, link)).collect()
        })
    }

    /// The bmodel of one module.
    pub fn bmodel(&self, module: &Module, link: bool) -> Content {
        self.build(&[module], link).bmodel(&module.name)
    }

    /// Writes a stored file to `$RIG/NAME`.
    pub fn file(&self, name: &str, content: &Content) -> PathBuf {
        self.store.write_file(content, &self.path(name)).unwrap();
        self.path(name)
    }

    /// The real `model_tool`.
    pub fn model_tool(&self) -> std::process::Command {
        let root = &INSTALLED[0];
        let mut command = std::process::Command::new(root.join("bin/model_tool"));
        command.env("LD_LIBRARY_PATH", format!("{0}/lib:{0}/lib/third_party", root.display()));
        command
    }

    /// Fails unless tools/bmodel_diff.py calls the two the same model.
    pub fn assert_same_model(&self, first: &Path, second: &Path) {
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tools/bmodel_diff.py");
        let mut python = std::process::Command::new("python3");
        let output = python
            .arg(script)
            .arg(INSTALLED[0].join("include"))
            .args([first, second])
            .output()
            .unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
        );
    }
}

pub fn tool(name: &str, root: &Path, identity: &str) -> Tool {
    Tool::new(name, Digest::of(format!("{name} {identity}")), Arc::new(root.to_owned()))
}

/// Adds the nodes of `module` as a front end would.
pub fn add(graph: &Graph, compiler: &Arc<Compiler>, module: &Module, link: bool) -> NodeRef {
    let Module { name, text, weights, deploy } = module.clone();
    let node =
        Node::new(format!("t/{name}:mlir"), "test", mlkiln_tpu::logic::ALL).setting("text", &text);
    let mlir = graph.add(node, move |run| run.output_bytes("mlir", &text));
    let mlir = Input::Output(mlir, mlkiln_cache::TreePath::new("mlir").unwrap());
    compiler.add(graph, "t", Piece { name, mlir, weights, deploy, io_config: None, link }).unwrap()
}

impl Built {
    pub fn visit(&self, id: &str) -> &Visit {
        self.0
            .iter()
            .find(|visit| visit.id.as_str() == id)
            .unwrap_or_else(|| panic!("no node {id}"))
    }

    pub fn piece(&self, name: &str) -> &Visit {
        self.visit(&format!("t/{name}:bmodel"))
    }

    pub fn bmodel(&self, name: &str) -> Content {
        let record = self.piece(name).record.as_ref();
        record.unwrap_or_else(|| panic!("{name} was not built: {}", self.errors())).outputs[BMODEL]
            .clone()
    }

    /// How many nodes ran the compiler.
    pub fn compiles(&self) -> usize {
        self.0
            .iter()
            .filter(|visit| visit.status == Status::Ran && visit.method == Some("compiled"))
            .count()
    }

    pub fn errors(&self) -> String {
        let failures = self.0.iter().filter_map(|visit| visit.failure.as_ref());
        failures.map(|failure| format!("{:#}\n", failure.error)).collect()
    }
}
