//! The handshake: keys, curves and versions, the second attempt, and the client's certificate.

use super::scene::{LEAF, P256, P384, P521, PLAIN, Scene, TLS12, TLS13};

#[test]
#[ignore = "needs PostgreSQL and openssl: run it under .ci/with-postgres"]
fn each_usual_key_and_curve_is_encrypted_and_verified() {
    let scene = Scene::new();
    let verified = "sslmode=verify-ca sslrootcert=~/root.crt";
    let pss = "-sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:digest";
    for (key, signature, curve) in [
        (P521, "-sha256", "prime256v1"),
        (P521, "-sha512", "secp521r1"),
        (P384, "-sha512", "secp384r1"),
        (P256, "-sha512", "prime256v1"),
        ("-newkey rsa:2048", pss, "secp521r1"),
        ("-newkey rsa-pss -pkeyopt rsa_keygen_bits:2048", &format!("-sha384 {pss}"), "prime256v1"),
        ("-newkey ed25519", "", "prime256v1"),
    ] {
        scene.certify("root", None, key);
        // The root's RSA-PSS key is for any hash, and the server's for one.
        let key =
            key.replace("rsa-pss", "rsa-pss -pkeyopt rsa_pss_keygen_md:sha384 -pkeyopt rsa_pss_keygen_mgf1_md:sha384");
        scene.certify("server", Some("root"), &format!("{key} {signature} {LEAF}"));
        // Ed25519 has no hash to bind to.
        let binding = if key.contains("ed25519") { "disable" } else { "require" };
        scene.server.query(&format!("ALTER SYSTEM SET ssl_ecdh_curve = '{curve}'"));
        scene.present("server");
        scene.both_connect(&format!("{verified} channel_binding={binding}"), TLS13);
        let older = format!("{verified} channel_binding={binding} PGSSLMAXPROTOCOLVERSION=TLSv1.2");
        match key.contains("rsa-pss") {
            true => scene.refuses(&older, 9, "allow TLS 1.3"),
            false => scene.both_connect(&older, TLS12),
        }
    }
    scene.connects("", TLS13);
    scene.server.set("ssl_max_protocol_version", "TLSv1.2");
    scene.connects("", TLS12);
    scene.both_refuse("sslmode=require PGSSLMINPROTOCOLVERSION=TLSv1.3", 9, "ssl_min_protocol_version");
}

#[test]
#[ignore = "needs PostgreSQL and openssl: run it under .ci/with-postgres"]
fn only_prefer_and_allow_make_a_second_attempt() {
    let scene = Scene::new();
    scene.certify("server", None, P256);
    scene.certify("other", None, P256);
    // The files are not read for a server without TLS.
    scene.both_connect("sslrootcert=~/other.key", PLAIN);
    scene.present("server");
    scene.both_connect("", TLS13);
    scene.both_connect("sslmode=allow", PLAIN);
    scene.both_connect("sslrootcert=~/other.crt", PLAIN);
    scene.both_refuse("sslrootcert=~/other.crt sslmode=require", 9, "does not lead to a root");
    scene.both_refuse("sslrootcert=~/other.crt channel_binding=require", 9, "does not lead to a root");
    scene.refuses("sslrootcert=~/other.key", 2, "holds no certificate");
    scene.refuses("sslrootcert=~/missing.crt", 2, "missing.crt");

    scene.allow("hostssl replication bridge all scram-sha-256");
    scene.both_connect("sslmode=allow", TLS13);
    scene.both_refuse("sslmode=disable", 9, "pg_hba.conf");
    scene.both_refuse("sslrootcert=~/other.crt", 9, "does not lead to a root");
    scene.both_refuse("password=wrong", 9, "authentication failed");

    scene.allow("hostnossl replication bridge all trust\nhostssl replication bridge all scram-sha-256");
    scene.both_connect("password=wrong", PLAIN);
    scene.both_refuse("password=wrong sslmode=require", 9, "authentication failed");
    // A refusal of the client's own is final.
    scene.both_refuse("PGPASSWORD=", 9, "asks for a password");

    scene.certify("exotic", None, "-newkey ed448");
    scene.present("exotic");
    scene.connects("", PLAIN);
    scene.refuses("sslmode=require", 9, "no TLS could be agreed on");
}

#[test]
#[ignore = "needs PostgreSQL and openssl: run it under .ci/with-postgres"]
fn a_direct_handshake_works_from_version_17() {
    let scene = Scene::new();
    scene.certify("server", None, P256);
    scene.present("server");
    let direct = "sslmode=require PGSSLNEGOTIATION=direct";
    match &*scene.server.query("SELECT current_setting('server_version_num')::int >= 170000") {
        "t" => scene.both_connect(direct, TLS13),
        _ => scene.refuses(direct, 6, "version 17"),
    }
}

#[test]
#[ignore = "needs PostgreSQL and openssl: run it under .ci/with-postgres"]
fn a_client_certificate_is_sent_as_the_options_say() {
    let scene = Scene::new();
    scene.certify("root", None, P256);
    scene.certify("bridge", Some("root"), &format!("{P521} {LEAF}"));
    scene.present("root");
    let own = "sslmode=require sslcert=~/bridge.crt sslkey=~/bridge.key";
    scene.refuses(&format!("{own} PGSSLCERTMODE=require"), 9, "sslcertmode=require forbids");
    scene.both_connect("sslcert=~/missing.crt", TLS13);

    scene.server.set("ssl_ca_file", "../root.crt");
    scene.allow("hostssl replication bridge all cert");
    scene.connects(&format!("{own} sslcertmode=require require_auth=none"), TLS13);
    scene.refuses(&format!("{own} PGSSLCERTMODE=disable"), 9, "client certificate");
    scene.both_refuse("sslmode=require", 9, "client certificate");
    scene.both_refuse(&format!("{own} channel_binding=require"), 9, "scram-sha-256");
    scene.both_refuse(&format!("{own} sslkey=~/root.key"), 2, "is not the key of");

    scene.certify("bridge", Some("root"), &format!("-newkey rsa:2048 {LEAF}"));
    scene.join(".postgresql/postgresql.crt", &["bridge.crt"]);
    scene.join(".postgresql/postgresql.key", &["bridge.key"]);
    scene.set_mode(".postgresql/postgresql.key", 0o644);
    scene.both_refuse("", 2, "chmod 600");
    scene.set_mode(".postgresql/postgresql.key", 0o600);
    scene.both_connect("", TLS13);

    // Writing over the file keeps its owner and its mode.
    let convert = "pkcs8 -topk8 -in bridge.key -out .postgresql/postgresql.key";
    scene.openssl(&format!("{convert} -nocrypt -outform DER"));
    scene.both_connect("", TLS13);
    scene.openssl(&format!("{convert} -passout pass:sesame"));
    scene.both_connect("sslpassword=sesame", TLS13);
    scene.both_refuse("sslpassword=wrong", 2, "check sslpassword");
    scene.refuses("", 2, "add sslpassword");
}
