//! Real cache and execution servers on loopback, as `tools/install-servers` provides them.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::{Project, dev_dir, wait_until};

/// The token that the TLS ports of [`Server::nginx`] ask for.
pub const TOKEN: &str = "s3cret-t0ken";
/// The secret key of [`Server::minio`].
pub const SECRET_KEY: &str = "s3cret/k+ey";

/// The user and password that [`Server::squid`] and [`Server::microsocks`] ask for.
pub const PROXY_LOGIN: &str = "tester:letmein";

/// A server with empty storage. Dropping it stops it.
pub struct Server {
    child: Child,
    folder: tempfile::TempDir,
    /// What to give mlkiln.
    pub url: String,
    /// The server's port.
    pub port: u16,
    env: Vec<(&'static str, String)>,
}

impl Server {
    /// nginx with WebDAV and nothing else.
    pub fn webdav() -> Self {
        Self::nginx("http", "location / { root data; dav_methods PUT MKCOL; }")
    }

    /// nginx with these directives in its one server. With the scheme `https` or `grpcs` it has a
    /// certificate of its own, and asks for [`TOKEN`].
    pub fn nginx(scheme: &str, directives: &str) -> Self {
        let (folder, port) = (temporary(), free_port());
        let mut env = Vec::new();
        let mut listen = format!("listen 127.0.0.1:{port}");
        listen += if scheme.starts_with("grpc") { " http2" } else { "" };
        if scheme.ends_with('s') {
            make_certificate(folder.path());
            listen += &format!(
                " ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem;
                 if ($http_authorization != 'Bearer {TOKEN}') {{ return 401; }} gzip off"
            );
            env.push(("SSL_CERT_FILE", folder.path().join("cert.pem").display().to_string()));
            env.push(("MLKILN_REMOTE_TOKEN", TOKEN.to_owned()));
        }
        let temp = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|name| format!("{name}_temp_path {name};"));
        let config = format!(
            "daemon off; master_process off; pid pid; error_log stderr; events {{}}
             http {{ access_log access.log; client_max_body_size 0; sendfile on; {} server {{ {listen}; {directives} }} }}",
            temp.join(" ")
        );
        fs::write(folder.path().join("nginx.conf"), config).expect("the folder is writable");
        let mut command = Command::new(installed("/usr/sbin/nginx"));
        command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder.path());
        Self::start(command, folder, port, format!("{scheme}://127.0.0.1:{port}"), env)
    }

    /// MinIO with one bucket. It is told to contact nobody.
    pub fn minio() -> Self {
        let (folder, port) = (temporary(), free_port());
        fs::create_dir(folder.path().join("data/bucket")).expect("the folder is writable");
        let mut command = Command::new(installed("bin/minio"));
        command.args(["server", "--quiet", "--address", &format!("127.0.0.1:{port}"), "data"]);
        command
            .env("HOME", folder.path())
            .env("MINIO_DOMAIN", "localhost")
            .env("MINIO_UPDATE", "off")
            .env("MINIO_BROWSER", "off");
        command.env("MINIO_ROOT_USER", "tester").env("MINIO_ROOT_PASSWORD", SECRET_KEY);
        let env = vec![
            ("AWS_ENDPOINT_URL_S3", format!("http://127.0.0.1:{port}")),
            ("AWS_ACCESS_KEY_ID", "tester".to_owned()),
            ("AWS_SECRET_ACCESS_KEY", SECRET_KEY.to_owned()),
            ("AWS_SESSION_TOKEN", String::new()),
        ];
        let server = Self::start(command, folder, port, "s3://bucket/a%20prefix".to_owned(), env);
        // It listens before it serves.
        wait_until("MinIO is ready", || {
            crate::http::status_of(port, "/minio/health/cluster") == Some(200)
        });
        server
    }

    /// buildbox-casd: a cache and an executor, whose commands see only the system's folders.
    pub fn casd() -> Self {
        let (folder, port) = (temporary(), free_port());
        let mut command = Command::new(installed("buildbox/buildbox-casd"));
        command.args(["--bind", &format!("127.0.0.1:{port}"), "--jobs", "2", "--buildbox-run"]);
        command
            .arg(installed("buildbox/buildbox-run"))
            .arg("--runner-arg=--staging-mode=copy-or-link");
        for mount in ["/usr:/usr", "/usr/bin:/bin", "/usr/lib:/lib", "/usr/lib64:/lib64"] {
            command.arg(format!("--runner-arg=--ro-bind-mount={mount}"));
        }
        command.arg(folder.path().join("data"));
        Self::start(command, folder, port, format!("grpc://127.0.0.1:{port}"), Vec::new())
    }

    /// Squid, which forwards to loopback alone. To it, `localhost` is 127.0.0.2 and
    /// `bucket.localhost` is 127.0.0.1.
    pub fn squid() -> Self {
        let folder = temporary();
        let port = free_port();
        let write = |name: &str, text: &str| {
            fs::write(folder.path().join(name), text).expect("the folder is writable");
        };
        // Started by root, it goes on as another user.
        fs::set_permissions(folder.path(), PermissionsExt::from_mode(0o777)).expect("it is ours");
        let here = folder.path().display();
        write("hosts", "127.0.0.2 localhost\n127.0.0.1 bucket.localhost\n");
        write(
            "squid.conf",
            &format!(
                "http_port 127.0.0.1:{port}
                 hosts_file {here}/hosts
                 dns_nameservers 127.0.0.1
                 visible_hostname localhost
                 pid_filename none
                 pinger_enable off
                 cache deny all
                 cache_log {here}/cache.log
                 access_log stdio:{here}/access.log
                 auth_param basic program /usr/lib/squid/basic_fake_auth
                 acl logged_in proxy_auth REQUIRED
                 acl loopback dst 127.0.0.0/8
                 http_access allow loopback logged_in
                 http_access deny all\n"
            ),
        );
        let mut command = Command::new(installed("/usr/sbin/squid"));
        command
            .args(["-N", "-n", &format!("test{port}"), "-f"])
            .arg(folder.path().join("squid.conf"));
        let url = format!("http://{PROXY_LOGIN}@127.0.0.1:{port}");
        Self::start(command, folder, port, url, Vec::new())
    }

    /// microsocks, a SOCKS5 proxy.
    pub fn microsocks() -> Self {
        let port = free_port();
        let (user, password) = PROXY_LOGIN.split_once(':').expect("it has both");
        let mut command = Command::new(installed("/usr/bin/microsocks"));
        command.args(["-i", "127.0.0.1", "-p", &port.to_string(), "-u", user, "-P", password]);
        let url = format!("socks5h://{PROXY_LOGIN}@127.0.0.1:{port}");
        Self::start(command, temporary(), port, url, Vec::new())
    }

    /// Waits until the server has logged `text`.
    pub fn wait_for_log(&self, text: &str) {
        let has = |name| {
            fs::read_to_string(self.folder.path().join(name)).is_ok_and(|log| log.contains(text))
        };
        wait_until(&format!("the log has `{text}`"), || has("access.log") || has("log"));
    }

    /// The folder that it stores things in.
    pub fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    /// `project` with this server in `variable`, and what is needed to reach it.
    pub fn attach(&self, project: Project, variable: &str) -> Project {
        let project = project.with_env(variable, &self.url);
        self.env.iter().fold(project, |project, (name, value)| project.with_env(name, value))
    }

    fn start(
        mut command: Command,
        folder: tempfile::TempDir,
        port: u16,
        url: String,
        env: Vec<(&'static str, String)>,
    ) -> Self {
        let log = folder.path().join("log");
        let file = fs::File::create(&log).expect("the folder is writable");
        command
            .current_dir(folder.path())
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(file);
        let mut server =
            Self { child: command.spawn().expect("the server starts"), folder, url, port, env };
        wait_until("the server listens", || {
            let ended = server.child.try_wait().expect("it can be asked");
            assert!(
                ended.is_none(),
                "{command:?} ended:\n{}",
                fs::read_to_string(&log).unwrap_or_default()
            );
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let group = format!("-{}", self.child.id());
        let _ = Command::new("/bin/sh").args(["-c", "kill -s KILL -- $0", &group]).status();
        let _ = self.child.wait();
    }
}

/// A program that `tools/install-servers` installs.
pub fn installed(program: &str) -> PathBuf {
    let path = dev_dir().join("servers").join(program);
    assert!(path.exists(), "{} is missing: run tools/install-servers", path.display());
    path
}

/// A port on loopback on which nothing listens.
pub fn free_port() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").expect("loopback has a free port");
    listener.local_addr().expect("a listener has an address").port()
}

fn temporary() -> tempfile::TempDir {
    let folder =
        tempfile::Builder::new().prefix("mlkiln-server-").tempdir().expect("a temporary folder");
    fs::create_dir(folder.path().join("data")).expect("the folder is writable");
    folder
}

fn make_certificate(folder: &Path) {
    let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE -keyout key.pem -out cert.pem";
    let made =
        Command::new("openssl").args(arguments.split_whitespace()).current_dir(folder).output();
    assert!(made.as_ref().is_ok_and(|made| made.status.success()), "{made:?}");
}
