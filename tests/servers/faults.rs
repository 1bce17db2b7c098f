//! A faulty server costs one warning, and fails the build only if it is required.

use std::fs;
use std::io::{self, Read};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use mlkiln_testkit::Project;
use mlkiln_testkit::servers::{Server, free_port};

use crate::*;

/// `seq 2500000 | wc -c`.
const FIRST_SIZE: &str = "18888896\n";

/// Builds on a new machine, with the fault forbidden and then allowed.
#[track_caller]
fn survives(attach: impl Fn(Project) -> Project, cause: &str) {
    let machine = || attach(Project::new(&format!("[remote]\ntimeout = 3\n{TASKS}")));
    machine().try_build(&["--remote-required"]).exits(1).says(cause).says("is required");
    let project = machine();
    let run = project.build(&[]);
    assert!(matches!(warnings(&run)[..], [only] if only.contains(cause)), "{}", run.stderr);
    assert!(project.read("out/second/o").ends_with(FIRST_SIZE));
    assert_eq!(
        project.read("out/first/o").lines().map(|n| n.parse::<u64>().unwrap()).sum::<u64>(),
        2_500_000 * 2_500_001 / 2
    );
}

/// With the server at `port` as an HTTP cache, a gRPC cache, and a cache and an executor at once.
fn survives_in_each_role(port: u16, cause: &str) {
    let [http, grpc] = &["http", "grpc"].map(|scheme| format!("{scheme}://127.0.0.1:{port}"));
    std::thread::scope(|scope| {
        scope.spawn(|| survives(|project| project.with_env(CACHE, http), cause));
        scope.spawn(|| survives(|project| project.with_env(EXECUTOR, grpc), cause));
        survives(|project| project.with_env(CACHE, grpc).with_env(EXECUTOR, grpc), cause);
    });
}

fn warm(server: Server) -> Server {
    server.attach(Project::new(TASKS), CACHE).build(&["--remote-required"]);
    server
}

/// The files below `folder` that hold whole chunks.
fn chunks(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let within = |path: PathBuf| match path.metadata().unwrap() {
        found if found.is_dir() => chunks(&path),
        found => Vec::from_iter((found.len() == 8 << 20).then_some(path)),
    };
    entries.flat_map(within).collect()
}

#[test]
fn a_server_that_refuses() {
    survives_in_each_role(free_port(), "refused");
}

#[test]
fn a_server_that_hangs() {
    let never_accepts = TcpListener::bind("127.0.0.1:0").unwrap();
    survives_in_each_role(never_accepts.local_addr().unwrap().port(), "does not answer");
}

#[test]
fn a_server_that_answers_with_errors() {
    std::thread::scope(|scope| {
        for (scheme, status) in
            [("http", "429"), ("http", "500"), ("http", "503"), ("grpc", "429"), ("grpc", "503")]
        {
            scope.spawn(move || {
                let server = Server::nginx(scheme, &format!("return {status};"));
                survives(|project| server.attach(project, CACHE), status);
            });
        }
    });
}

#[test]
fn a_server_that_takes_no_large_upload_is_still_read() {
    let server =
        Server::nginx("http", "client_max_body_size 1m; root data; dav_methods PUT MKCOL;");
    survives(|project| server.attach(project, CACHE), "413");
}

#[test]
fn a_server_that_cuts_transfers() {
    for (server, scheme) in [(warm(Server::webdav()), "http"), (warm(Server::casd()), "grpc")] {
        let url = format!("{scheme}://127.0.0.1:{}", relay(server.port, cut_after_a_megabyte));
        survives(|project| project.with_env(CACHE, &url), "broke off");
    }
}

#[test]
fn a_grpc_server_that_trickles() {
    let server = warm(Server::casd());
    // nginx sends small frames, each of which would count as progress.
    let small_frames =
        format!("http2_chunk_size 256; location / {{ grpc_pass 127.0.0.1:{}; }}", server.port);
    let front = Server::nginx("grpc", &small_frames);
    let url = format!("grpc://127.0.0.1:{}", relay(front.port, trickle));
    survives(|project| project.with_env(CACHE, &url), "does not answer in time");
}

#[test]
fn a_lost_or_spoilt_blob_is_made_again_and_mended() {
    let lose: fn(&Path) = |chunk| fs::remove_file(chunk).unwrap();
    let spoil: fn(&Path) = |chunk| {
        fs::remove_file(chunk).unwrap();
        fs::write(chunk, vec![b'7'; 8 << 20]).unwrap();
    };
    for (damage, cause) in [(lose, "has lost"), (spoil, "wrong bytes")] {
        let server = warm(Server::webdav());
        damage(&chunks(&server.data())[0]);
        survives(|project| server.attach(project, CACHE), cause);
        server.attach(Project::new(TASKS), CACHE).build(&["--remote-required"]).ran_only(&[]);
    }
    let server = warm(Server::casd());
    spoil(&chunks(&server.data())[0]);
    survives(|project| server.attach(project, CACHE), "wrong bytes");
}

#[test]
fn a_result_that_names_a_path_outside_its_folder_is_rejected() {
    const TASK: &str = "[task.t]\nrun = 'echo good > abcd'\noutputs = ['abcd']";
    let server = Server::webdav();
    let run = server.attach(Project::new(TASK), CACHE).build(&[]);
    let key: blake3::Hash = run.node("t")["key"].as_str().unwrap().parse().unwrap();

    // Change the path as a writer could: with the record's own check made right again.
    let entry = fs::read_dir(server.data().join("ac")).unwrap().next().unwrap().unwrap().path();
    let mut bytes = fs::read(&entry).unwrap();
    let find = |text: &[u8]| bytes.windows(text.len()).position(|window| window == text).unwrap();
    let (check, path) = (find(b"mlkiln-result 1 ") + 16, find(b"\"abcd\"") + 1);
    let mut rewrite = |name: &[u8; 4]| {
        bytes[path..path + 4].copy_from_slice(name);
        let hash = blake3::keyed_hash(key.as_bytes(), &bytes[check + 65..]);
        bytes[check..check + 64].copy_from_slice(hash.to_hex().as_bytes());
        fs::write(&entry, &bytes).unwrap();
        server.attach(Project::new(TASK), CACHE)
    };
    rewrite(b"wxyz").build(&[]).ran_only(&[]);
    let project = rewrite(b"../x");
    project.build(&[]).ran_only(&["t"]).says("names a path outside its folder");
    assert!(!project.path("out/x").exists());
}

/// Passes bytes from one end of a connection to the other.
type Pump = fn(&TcpStream, &TcpStream) -> io::Result<u64>;

fn cut_after_a_megabyte(from: &TcpStream, mut to: &TcpStream) -> io::Result<u64> {
    io::copy(&mut from.take(1 << 20), &mut to)
}

fn trickle(from: &TcpStream, mut to: &TcpStream) -> io::Result<u64> {
    while io::copy(&mut from.take(1), &mut to)? > 0 {
        std::thread::sleep(Duration::from_micros(200));
    }
    Ok(0)
}

/// A port that leads to `port`, and brings the answers back with `back`.
fn relay(port: u16, back: Pump) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let own = listener.local_addr().unwrap().port();
    let start = |from: TcpStream, to: TcpStream, pump: Pump| {
        std::thread::spawn(move || {
            let _ = pump(&from, &to);
            let _ = [from, to].map(|stream| stream.shutdown(Shutdown::Both));
        })
    };
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(server) = TcpStream::connect(("127.0.0.1", port)) else { return };
            let forth: Pump = |mut from, mut to| io::copy(&mut from, &mut to);
            start(client.try_clone().unwrap(), server.try_clone().unwrap(), forth);
            start(server, client, back);
        }
    });
    own
}
