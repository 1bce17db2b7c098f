//! A proxy that fails is named. tests/servers has the real ones.

use std::io::Write;
use std::net::TcpListener;

use mlkiln_testkit::http::{HttpServer, Response};
use mlkiln_testkit::servers::free_port;
use mlkiln_testkit::{Project, Run};

fn behind(proxy: &str, build_toml: &str) -> Project {
    let variables = [("http_proxy", proxy), ("https_proxy", proxy), ("no_proxy", "none.example")];
    let project = Project::new(build_toml);
    variables.iter().fold(project, |project, (name, value)| project.with_env(name, value))
}

fn ask_the_hub(proxy: &str) -> Run {
    let project = behind(proxy, "");
    let cache = project.outside("hub");
    let mut project = project
        .with_env("HF_ENDPOINT", format!("https://127.0.0.1:{}", free_port()))
        .with_env("HF_HUB_CACHE", cache)
        .with_env("HF_HUB_DOWNLOAD_TIMEOUT", "1");
    project.env.extend([("HF_HUB_OFFLINE".to_owned(), None)]);
    project.run(&["inspect", "hf:org/tiny"]).exits(1).says("cannot look up hf:org/tiny")
}

#[test]
fn a_proxy_that_never_answers() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap();
    let proxy = format!("socks5h://{address}");
    let named = format!("in time, through the proxy {address}");
    ask_the_hub(&proxy).says(&named);
    let project =
        behind(&proxy, "[remote]\ntimeout = 1\n[task.t]\nrun = 'touch o'\noutputs = ['o']");
    for scheme in ["http", "grpc"] {
        let remote = format!("{scheme}://127.0.0.1:{}", free_port());
        project.try_build(&["--remote-cache", &remote, "--remote-required"]).exits(1).says(&named);
    }
}

#[test]
fn a_proxy_that_refuses_the_tunnel() {
    for (status, words) in [(403, "answered 403 Forbidden"), (407, "USER:PASSWORD@")] {
        let proxy = HttpServer::start(move |_| Response::new(status, ""));
        ask_the_hub(&proxy.url()).says(&proxy.url().replace("http://", "the proxy ")).says(words);
    }
}

#[test]
fn a_proxy_that_is_not_there() {
    let run = ask_the_hub(&format!("http://127.0.0.1:{}", free_port()));
    assert!(!run.says("refused").says("through the proxy").says("NO_PROXY").stderr.contains("io:"));
}

#[test]
fn a_proxy_that_does_not_speak_tls() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy = format!("https://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let _ = stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n");
            let _ = std::io::copy(&mut stream, &mut std::io::sink());
        }
    });
    ask_the_hub(&proxy).says("not TLS; try http://");
}
