//! Squid and microsocks between mlkiln and its servers.

use mlkiln_testkit::Project;
use mlkiln_testkit::servers::{PROXY_LOGIN, Server, free_port};

use crate::*;

const TASK: &str = "[remote]\ntimeout = 3\n[task.t]\nrun = 'touch o'\noutputs = ['o']";
const REQUIRED: &[&str] = &["--remote-required"];

fn machine(server: &Server, variables: &[(&str, &str)]) -> Project {
    let project = server.attach(Project::new(TASK), CACHE);
    variables.iter().fold(project, |project, (name, value)| project.with_env(name, value))
}

#[test]
fn each_scheme_takes_its_own_proxy() {
    let squid = Server::squid();
    let plain = Server::webdav();
    let secure = Server::nginx("https", "location / { root data; dav_methods PUT MKCOL; }");
    let nobody = &format!("http://127.0.0.1:{}", free_port());

    machine(&plain, &[("HTTPS_PROXY", nobody)]).build(REQUIRED);
    machine(&secure, &[("http_proxy", nobody)]).build(REQUIRED);
    machine(&plain, &[("http_proxy", &squid.url), ("HTTP_PROXY", nobody), ("ALL_PROXY", nobody)])
        .build(REQUIRED)
        .ran_only(&[]);
    squid.wait_for_log(&format!("GET {}/ac/", plain.url));
    machine(&secure, &[("HTTPS_PROXY", &squid.url), ("all_proxy", nobody)]).build(REQUIRED);
    squid.wait_for_log(&format!("CONNECT 127.0.0.1:{}", secure.port));

    let run = machine(&plain, &[("ALL_PROXY", nobody)]).try_build(REQUIRED).exits(1);
    run.says("through the proxy 127.0.0.1");
    let without_login = squid.url.replace(&format!("{PROXY_LOGIN}@"), "");
    machine(&plain, &[("http_proxy", &without_login)]).try_build(REQUIRED).exits(1).says("407");
    let run = machine(&plain, &[("http_proxy", "ftp://me:hush@x")]).try_build(REQUIRED).exits(1);
    assert!(!run.says("http_proxy is no proxy's address").stderr.contains("hush"));
}

#[test]
fn no_proxy_takes_ranges_and_socks_serves_every_scheme() {
    let plain = Server::webdav();
    let nobody = &format!("http://127.0.0.1:{}", free_port());
    machine(&plain, &[("http_proxy", nobody), ("NO_PROXY", "a.example, 127.0.0.0/8")])
        .build(REQUIRED);
    machine(&plain, &[("http_proxy", nobody), ("NO_PROXY", "127.0.1.0/24")])
        .try_build(REQUIRED)
        .exits(1);
    let socks = Server::microsocks();
    machine(&plain, &[("ALL_PROXY", &socks.url)]).build(REQUIRED).ran_only(&[]);
    socks.wait_for_log(&format!("connected to 127.0.0.1:{}", plain.port));
}

#[test]
fn grpc_goes_direct_and_through_the_proxy_when_that_fails() {
    let casd = Server::casd();
    let nobody = &format!("http://127.0.0.1:{}", free_port());
    machine(&casd, &[("HTTPS_PROXY", nobody)]).build(REQUIRED);

    // Only Squid takes `localhost` for 127.0.0.2, where alone this port leads to the server.
    let port = free_port();
    let relay = format!(
        "listen 127.0.0.2:{port} http2; location / {{ grpc_pass 127.0.0.1:{}; }}",
        casd.port
    );
    let _relay = Server::nginx("grpc", &relay);
    let hidden = (CACHE, &*format!("grpc://localhost:{port}"));
    machine(&casd, &[hidden]).try_build(REQUIRED).exits(1).says("refused");
    machine(&casd, &[hidden, ("HTTPS_PROXY", nobody)])
        .try_build(REQUIRED)
        .says("nor through the proxy");
    let squid = Server::squid();
    machine(&casd, &[hidden, ("HTTPS_PROXY", &squid.url)]).build(REQUIRED).ran_only(&[]);
    squid.wait_for_log(&format!("CONNECT localhost:{port}"));
}
