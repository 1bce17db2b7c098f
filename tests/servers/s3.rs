//! S3's two kinds of address, and its errors, on MinIO.

use mlkiln_testkit::Project;
use mlkiln_testkit::http::{HttpServer, Response};
use mlkiln_testkit::servers::Server;

use crate::*;

const TASK: &str = "[task.t]\nrun = 'touch o'\noutputs = ['o']";
const REQUIRED: &[&str] = &["--remote-required"];

#[test]
fn a_bucket_in_the_host_name_is_the_same_bucket() {
    let minio = Server::minio();
    let squid = Server::squid();
    // Squid knows `bucket.localhost`, which not every resolver does.
    let virtual_host = minio
        .attach(Project::new(TASK), CACHE)
        .with_env("AWS_ENDPOINT_URL_S3", format!("http://localhost:{}", minio.port))
        .with_env("AWS_S3_ADDRESSING_STYLE", "virtual")
        .with_env("http_proxy", &squid.url);
    virtual_host.build(REQUIRED).ran_only(&["t"]);
    squid.wait_for_log(&format!("PUT http://bucket.localhost:{}/a%20prefix/ac/", minio.port));
    minio.attach(Project::new(TASK), CACHE).build(REQUIRED).ran_only(&[]);
}

#[test]
fn an_error_is_named_by_its_code() {
    let minio = Server::minio();
    for (variable, value, code) in [
        (CACHE, "s3://absent", "NoSuchBucket (create the bucket"),
        ("AWS_SECRET_ACCESS_KEY", "wrong", "SignatureDoesNotMatch"),
        ("AWS_SESSION_TOKEN", "stale", "InvalidTokenId (renew"),
    ] {
        let project = minio.attach(Project::new(TASK), CACHE).with_env(variable, value);
        project.try_build(REQUIRED).exits(1).says(code);
    }
    // Errors that need another region or another clock, with a page that quotes the request.
    for (status, elements, told) in [
        (400, "<Code>ExpiredToken</Code>", "ExpiredToken (renew"),
        (
            403,
            "<Code>RequestTimeTooSkewed</Code>",
            "RequestTimeTooSkewed (set this machine's clock",
        ),
        (403, "<Code>AccessDenied</Code><Message>Request has expired</Message>", "clock"),
        (
            400,
            "<Code>AuthorizationQueryParametersError</Code><Region>eu-west-1</Region>",
            "AWS_REGION to eu-west-1",
        ),
    ] {
        let page = format!("<Error>{elements}<Token-0>quoted token</Token-0></Error>");
        let faulty = HttpServer::start(move |_| Response::new(status, &*page));
        let project = minio.attach(Project::new(TASK), CACHE);
        let run = project.with_env("AWS_ENDPOINT_URL_S3", faulty.url()).try_build(REQUIRED);
        assert!(!run.exits(1).says(told).stderr.contains("quoted"));
    }
}
