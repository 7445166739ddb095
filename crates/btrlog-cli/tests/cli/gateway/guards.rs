//! Who is let in, and how much.

use std::io::Write;
use std::process::Command;

use btrlog_s2::{AppendAck, ReadBatch, batch};
use rustix::process::Signal;

use super::{APPEND, Gateway};
use crate::harness::cluster::{Cluster, Setup};
use crate::harness::process::eventually;

fn issue(cluster: &Cluster, file: &str, arguments: &str) -> String {
    cluster.run(&format!("key issue --out {file} {arguments}")).ok();
    std::fs::read_to_string(cluster.directory.path().join(file)).unwrap().lines().last().unwrap().into()
}

#[test]
fn a_token_has_its_keys_prefix_and_rights_until_it_is_revoked() {
    let cluster = Cluster::in_memory(Setup::AUTO.secure());
    let writer = issue(&cluster, "writer", "--secret secret --prefix shop-prod/ --rights write");
    let reader = issue(&cluster, "reader", "--secret secret --prefix shop-prod/orders --rights read");
    let stranger = issue(&cluster, "stranger", "--secret secret --prefix bank-prod/ --rights write");
    cluster.run("key init --out other").ok();
    let foreign = issue(&cluster, "foreign", "--secret other --prefix shop-prod/ --rights write");
    let secret =
        std::fs::read_to_string(cluster.directory.path().join("secret")).unwrap().lines().last().unwrap().to_owned();
    let (mut gateway, mut second) = (Gateway::start(&cluster, ""), Gateway::start(&cluster, ""));
    assert!(gateway.raw("GET /v1/basins HTTP/1.1\nHost: localhost", b"").starts_with("HTTP/1.1 401"));
    for (token, cause) in [("none", "is no key"), (&foreign, "not from this cluster"), (&secret, "is no key")] {
        gateway.token = token.into();
        gateway.refuses("GET basins", "", 401, cause);
    }
    (gateway.token, second.token) = (writer.clone(), writer);
    for request in ["PUT basins/shop-prod", "PUT streams/orders", "PUT streams/private"] {
        gateway.ok(request, "");
    }
    gateway.refuses("PUT basins/bank-prod", "", 403, "is only for");
    assert_eq!([&gateway, &second].map(|gateway| gateway.append("tea", "")), [Ok(0), Ok(1)]);

    second.token = reader;
    assert_eq!(second.bodies("seq_num=0"), ["tea", "tea"]);
    assert_eq!(second.ok("GET streams", "")["streams"].as_array().unwrap().len(), 1);
    for request in [APPEND, "DELETE streams/orders", "GET streams/private/records", "DELETE basins/shop-prod"] {
        second.refuses(request, "", 403, "permission_denied");
    }
    second.token = stranger;
    assert_eq!(second.ok("GET basins", "")["basins"], serde_json::json!([]));

    btrlog_s2::run(async {
        let connection = gateway.connect().await.unwrap();
        let (inputs, mut acks) = connection.append_session("orders").await.unwrap();
        let mut batches = connection.read_session("orders", "").await.unwrap();
        cluster.run("key revoke writer --secret secret").ok();
        let failure = loop {
            inputs.send(&batch(["until it is noticed"])).await;
            if let Err(failure) = acks.next::<AppendAck>().await {
                break failure;
            }
        };
        assert!(failure.0 == 401 && failure.1.contains("revoked"), "{failure:?}");
        while batches
            .next::<ReadBatch>()
            .await
            .map_err(|failure| assert_eq!(failure.0, 401))
            .is_ok_and(|it| it.is_some())
        {}
    });
    gateway.refuses("GET basins", "", 401, "revoked");
}

#[test]
fn a_writer_that_poses_as_a_gateway_is_sent_nothing() {
    let cluster = Cluster::in_memory(Setup::AUTO.secure());
    let mut gateway = Gateway::start(&cluster, "--timeout 2s");
    gateway.token = issue(&cluster, "key", "--secret secret --prefix shop-prod/ --rights write");
    let (home, trap) = (cluster.directory.path(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let options = btrlog::ClientOptions::default().key_file(home.join("key"));
    let client = btrlog::blocking::Client::connect_with(home.join(&cluster.store).to_str().unwrap(), options).unwrap();
    let pose = btrlog::WriterOptions::default()
        .lease(Some(std::time::Duration::from_secs(2)))
        .name("gateway a:1")
        .address(format!("http://{}", trap.local_addr().unwrap()));
    let _writer = client.create("shop-prod/orders", Default::default()).unwrap().open_with(&pose).unwrap();
    assert!(gateway.append("tea", "").unwrap_err().1.contains("not signed"));
    trap.set_nonblocking(true).unwrap();
    assert!(trap.accept().is_err());
}

#[test]
fn it_is_closed_by_default_and_to_web_pages() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    cluster.run("serve --listen 0.0.0.0:0").exits(2, "beyond loopback it needs --secret");
    cluster.run("serve --listen 127.0.0.1:0 --advertise example").exits(2, "give a URL");
    cluster.run("serve --listen 127.0.0.1:0 --tls-cert absent --tls-key absent").exits(2, "no use for TLS");
    let gateway = Gateway::with_stream(&cluster, "");
    cluster.run(&format!("serve --listen {}", gateway.address)).exits(4, "choose another --listen");
    let status = |headers| gateway.raw(&format!("GET /v1/basins HTTP/1.1\n{headers}"), b"")[9..12].to_owned();
    let refused = [
        "Host: rebound.example",
        "Host: localhost\nOrigin: http://localhost:3000",
        "Host: 127.0.0.1\nSec-Fetch-Site: cross-site",
    ];
    assert_eq!(refused.map(status), ["403"; 3]);
    assert_eq!(
        ["Host: localhost:80", "Host: [::1]:80", "Host: 127.0.0.1\nSec-Fetch-Site: none"].map(status),
        ["200"; 3]
    );
}

#[test]
fn input_past_a_limit_is_refused_and_appends_nothing() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    let gateway = Gateway::with_stream(&cluster, "");
    let post = |headers: String, body: &[u8]| {
        gateway.raw(&format!("POST /v1/streams/orders/records HTTP/1.1\nHost: localhost\n{headers}"), body)
    };
    assert!(post("Content-Length: 9000000000".into(), b"").starts_with("HTTP/1.1 413"));
    assert!(post(format!("Padding: {}", "x".repeat(40_000)), b"").starts_with("HTTP/1.1 431"));
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(&vec![b' '; 9 << 20]).unwrap();
    let inflating = encoder.finish().unwrap();
    assert!(
        post(format!("Content-Encoding: gzip\nContent-Length: {}", inflating.len()), &inflating)
            .starts_with("HTTP/1.1 413")
    );
    let many = format!(r#"{{"records": [{}{{}}]}}"#, "{},".repeat(1000));
    for (json, status, cause) in [
        ("{", 400, "bad_json"),
        (r#"{"records": [{"data": "x"}]}"#, 422, "records.0.data is unknown"),
        (r#"{"records": [{"body": "x"}], "matchSeqNum": 7}"#, 422, "matchSeqNum is unknown"),
        (r#"{"records": [{"body": "x"}]} {}"#, 400, "trailing"),
        ("\u{feff}{\"records\": []}", 422, "must not be empty"),
        (r#"{"records": []}"#, 422, "must not be empty"),
        (&many, 422, "1000 records"),
    ] {
        gateway.refuses(APPEND, json, status, cause);
    }
    gateway.refuses("GET streams/orders/records?count=many", "", 400, "bad_query");
    gateway.refuses(&format!("GET streams/orders/records?timestamp={}", u64::MAX), "", 416, "tail");
    btrlog_s2::run(async {
        let (inputs, mut acks) = gateway.connect().await.unwrap().append_session("orders").await.unwrap();
        inputs.send_raw(vec![0xff; 4].into()).await;
        assert!(acks.next::<AppendAck>().await.unwrap_err().1.contains("more than 2 MiB"));
        // What follows a failed condition in a session is not appended.
        let (inputs, mut acks) = gateway.connect().await.unwrap().append_session("orders").await.unwrap();
        inputs.send(&btrlog_s2::AppendInput { match_seq_num: Some(5), ..batch(["early"]) }).await;
        inputs.send(&batch(["late"])).await;
        assert_eq!(acks.next::<AppendAck>().await.unwrap_err().0, 412);
    });
    assert_eq!(gateway.append("first", ""), Ok(0));
}

#[test]
fn a_tenants_limit_holds() {
    let cluster = Cluster::in_memory(Setup::AUTO);
    let gateway = Gateway::with_stream(&cluster, "");
    cluster.run("limit set shop-prod/ --logs 2").ok();
    gateway.refuses("PUT streams/another", "", 403, "quota_exhausted");
}

#[test]
fn a_stop_answers_what_it_has_taken_and_ends_the_sessions() {
    let cluster = Cluster::in_memory(Setup::AUTO);
    let owner = Gateway::with_stream(&cluster, "--lease 1h");
    owner.append("first", "").unwrap();
    for gateway in [Gateway::start(&cluster, ""), owner] {
        let answered = btrlog_s2::run(async {
            let (inputs, mut acks) = gateway.connect().await.unwrap().append_session("orders").await.unwrap();
            for _ in 0..500 {
                inputs.send(&batch(["tea"])).await;
            }
            let mut answered = acks.next::<AppendAck>().await.unwrap().unwrap().end.unwrap().seq_num;
            gateway.process.signal(Signal::TERM);
            loop {
                match acks.next::<AppendAck>().await {
                    Ok(ack) => answered = ack.unwrap().end.unwrap().seq_num,
                    Err(failure) if failure.1.contains("server_draining") => break answered,
                    Err(failure) => panic!("{failure:?}"),
                }
            }
        });
        gateway.process.wait().ok();
        assert_eq!(Gateway::start(&cluster, "").append("next", ""), Ok(answered));
    }
}

#[test]
#[ignore = "needs openssl and curl"]
fn gateways_speak_tls_to_clients_and_to_each_other_and_take_up_new_certificates() {
    let cluster = Cluster::in_memory(Setup::AUTO);
    let run = |program: &str, arguments: &str| {
        let output =
            Command::new(program).args(arguments.split(' ')).current_dir(cluster.directory.path()).output().unwrap();
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()
    };
    let new = "req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256";
    let extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    let certify = || {
        run("openssl", &format!("{new} -subj /CN=ca -keyout ca.key -out ca.crt"));
        run(
            "openssl",
            &format!("{new} -subj /CN=gateway -keyout own.key -out own.crt -CA ca.crt -CAkey ca.key {extensions}"),
        );
    };
    certify();
    cluster
        .run("serve --listen 127.0.0.1:0 --tls-cert own.crt --tls-key ca.key")
        .exits(2, "give the key of that certificate");
    let start = |more| {
        Gateway::start(&cluster, &format!("--tls-cert own.crt --tls-key own.key --lease 1s --timeout 2s {more}"))
    };
    let [first, second, third, distrustful] = ["--tls-ca ca.crt", "--tls-ca ca.crt", "--tls-ca ca.crt", ""].map(start);
    cluster.run("create shop-prod/orders").ok();
    let append = |gateway: &Gateway, version| {
        let request = r#"-H S2-Basin:shop-prod --data {"records":[{"body":"tea"}]}"#;
        run(
            "curl",
            &format!(
                "-sS --noproxy * --cacert ca.crt {version} {request} https://{}/v1/streams/orders/records",
                gateway.address
            ),
        )
    };
    assert!(append(&first, "--http2").contains(r#""start":{"seq_num":0"#));
    eventually("the other passes it on", || append(&second, "--http1.1").contains(r#""start":{"seq_num":1"#));
    assert!(append(&distrustful, "--http2").contains("UnknownIssuer"));

    std::fs::write(cluster.directory.path().join("own.key"), "half a renewal").unwrap();
    eventually("it warns", || first.process.stderr().contains("it keeps the certificate that it has"));
    assert!(append(&first, "--http2").contains(r#""start":{"seq_num":2"#));
    certify();
    eventually("it shows the new certificate", || append(&first, "--http2").contains(r#""start":{"seq_num":3"#));
    eventually("another trusts that", || append(&third, "--http2").contains(r#""start":{"seq_num":4"#));
}
