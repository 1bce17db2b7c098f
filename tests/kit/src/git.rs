//! Real git on a project's folder, without the developer's own settings.

use std::process::Command;

use crate::Project;
use crate::upstream::succeed;

impl Project {
    /// Runs git in the project, which must succeed, and gives what it printed.
    #[track_caller]
    pub fn git(&self, arguments: &[&str]) -> String {
        let mut command = Command::new("git");
        command.env("GIT_CONFIG_GLOBAL", self.outside("no git settings"));
        command.env("GIT_CONFIG_NOSYSTEM", "1").current_dir(&self.root);
        command.args(["-c", "user.name=test", "-c", "user.email=test@example.invalid"]);
        succeed(command.args(arguments)).trim_end().to_owned()
    }

    /// Commits every file, in a new repository on the branch `main` if there is none. Gives the commit.
    #[track_caller]
    pub fn commit(&self) -> String {
        if !self.path(".git").exists() {
            self.git(&["init", "-q", "-b", "main"]);
        }
        self.git(&["add", "-A"]);
        self.git(&["commit", "-q", "-m", "A change"]);
        self.git(&["rev-parse", "HEAD"])
    }

    /// A fresh clone in the folder `name` beside the project, with an empty cache of its own.
    #[track_caller]
    pub fn git_clone(&self, name: &str) -> Self {
        let mut clone = self.clone();
        clone.root = self.outside(name);
        clone.cache = self.outside(&format!("{name} cache"));
        self.git(&["clone", "-q", ".", &clone.root.to_string_lossy()]);
        clone
    }
}
