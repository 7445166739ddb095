//! Which certificates of a server are trusted: chains, names and revocation.

use std::fs;

use super::scene::{LEAF, P256, Scene, TLS13};
use crate::harness::postgres::hand_over;

const VERIFY: &str = "sslmode=verify-ca sslrootcert=~/root.crt";
const PAST: &str = "20200101000000Z";

/// Runs `openssl ca` as that authority, which remembers what it has revoked.
fn act_as(scene: &Scene, issuer: &str, arguments: &str) {
    fs::File::options().create(true).append(true).open(scene.site.path(&format!("{issuer}.index"))).unwrap();
    let settings = format!(
        "[ca]\ndefault_ca = it\n[it]\ndatabase = {issuer}.index\nnew_certs_dir = .\nrand_serial = yes\n\
         default_md = sha256\ndefault_days = 2\ndefault_crl_days = 2\npolicy = any\nunique_subject = no\n\
         [any]\ncommonName = supplied\n[authority]\nbasicConstraints = CA:TRUE\n\
         [version2]\nauthorityKeyIdentifier = keyid\n\
         [partial]\nissuingDistributionPoint = critical, onlyCA:TRUE\n"
    );
    scene.write("ca.cnf", &settings);
    scene.openssl(&format!("ca -batch -notext -config ca.cnf -cert {issuer}.crt -keyfile {issuer}.key {arguments}"));
}

/// Has the server present a certificate without extensions, which is of version 1 before OpenSSL 3.2.
fn present_bare(scene: &Scene, issuer: &str, arguments: &str) {
    scene.openssl(&format!("req -new -nodes {P256} -subj /CN=db.test -keyout server.key -out server.csr"));
    hand_over(&scene.site.path("server.key"));
    act_as(scene, issuer, &format!("-in server.csr -out server.crt {arguments}"));
    present_with_issuer(scene, issuer);
}

fn present_leaf(scene: &Scene, issuer: &str, arguments: &str) {
    scene.certify("server", Some(issuer), &format!("{P256} {LEAF} {arguments}"));
    present_with_issuer(scene, issuer);
}

fn present_with_issuer(scene: &Scene, issuer: &str) {
    scene.join("server.crt", &["server.crt", &format!("{issuer}.crt")]);
    scene.present("server");
}

fn by_name(scene: &Scene, host: &str) -> String {
    format!("{VERIFY} sslmode=verify-full host={host} hostaddr={}", scene.server.address.ip())
}

#[test]
#[ignore = "needs PostgreSQL and openssl: run it under .ci/with-postgres"]
fn a_name_is_checked_as_libpq_does() {
    let scene = Scene::new();
    let ip = scene.server.address.ip().to_string();
    scene.certify("root", None, &format!("{P256} -subj /CN={ip}"));
    scene.present("root");
    scene.both_connect(&by_name(&scene, &ip), TLS13);
    scene.both_refuse("sslmode=verify-ca", 2, "needs a root certificate");
    scene.refuses("sslrootcert=system", 9, "does not lead to a root");

    present_leaf(&scene, "root", &format!("-subj /CN=db.test -addext subjectAltName=DNS:*.wild.test,IP:{ip}"));
    for host in ["db.WILD.test", &ip] {
        scene.both_connect(&by_name(&scene, host), TLS13);
    }
    for host in ["db.test", "a.db.wild.test", "127.0.0.1"] {
        scene.both_refuse(&by_name(&scene, host), 9, "not valid for name");
    }
    scene.both_connect(&format!("{VERIFY} host=any!text hostaddr={ip}"), TLS13);
    present_bare(&scene, "root", "");
    scene.both_connect(&by_name(&scene, "db.test"), TLS13);
    scene.both_refuse(&by_name(&scene, "other.test"), 9, "not valid for name");

    scene.certify("narrow", Some("root"), &format!("{P256} -addext nameConstraints=permitted;DNS:ours.test"));
    present_leaf(&scene, "narrow", "-addext subjectAltName=DNS:db.ours.test");
    scene.both_connect(&by_name(&scene, "db.ours.test"), TLS13);
    for name in ["-addext subjectAltName=DNS:db.test", "-subj /CN=db.test"] {
        present_leaf(&scene, "narrow", name);
        scene.both_refuse(&by_name(&scene, "db.test"), 9, "invalid peer certificate");
    }
    present_bare(&scene, "narrow", "");
    scene.both_refuse(&by_name(&scene, "db.test"), 9, "invalid peer certificate");
}

#[test]
#[ignore = "needs PostgreSQL and openssl: run it under .ci/with-postgres"]
fn every_link_of_a_chain_is_checked() {
    let scene = Scene::new();
    // Both ways in which a chain is found.
    let presenters = [present_leaf, present_bare];
    for (root, middle, is_valid) in [
        ("", "", true),
        ("", LEAF, false),
        (LEAF, "", false),
        ("-addext basicConstraints=CA:TRUE,pathlen:0", "", false),
        ("", "-addext keyUsage=digitalSignature", false),
        ("-addext extendedKeyUsage=clientAuth", "", false),
        ("", "-addext 1.2.3.4=critical,ASN1:NULL", false),
    ] {
        scene.certify("root", None, &format!("{P256} {root}"));
        scene.certify("middle", Some("root"), &format!("{P256} {middle}"));
        for present in presenters {
            present(&scene, "middle", "");
            match is_valid {
                true => scene.both_connect(VERIFY, TLS13),
                false => scene.both_refuse(VERIFY, 9, "invalid peer certificate"),
            }
        }
    }

    scene.certify("root", None, P256);
    scene.certify("impostor", None, &format!("{P256} -subj /CN=root"));
    for present in presenters {
        present(&scene, "impostor", "");
        scene.both_refuse(VERIFY, 9, "does not lead to a root");
    }
    let expired = format!("-startdate {PAST} -enddate {PAST}");
    present_bare(&scene, "root", &expired);
    scene.both_refuse(VERIFY, 9, "it has expired");

    // Marked as an authority, as `openssl req` does by default.
    scene.certify("server", Some("root"), P256);
    scene.present("server");
    scene.both_connect(VERIFY, TLS13);
    scene.both_refuse("sslmode=verify-ca sslrootcert=~/server.crt", 2, "no certificate of a root");
    scene.openssl("req -new -key root.key -subj /CN=root -out root.csr");
    act_as(&scene, "root", &format!("-selfsign -in root.csr -out old.crt -extensions authority {expired}"));
    scene.both_refuse("sslmode=verify-ca sslrootcert=~/old.crt", 9, "has not expired");
}

#[test]
#[ignore = "needs PostgreSQL and openssl: run it under .ci/with-postgres"]
fn a_revoked_certificate_is_refused_wherever_the_list_is() {
    let scene = Scene::new();
    scene.certify("root", None, P256);
    scene.certify("middle", Some("root"), P256);
    present_leaf(&scene, "middle", "");
    scene.join(".postgresql/root.crt", &["middle.crt", "root.crt"]);
    let publish = |issuer: &str, arguments: &str| {
        act_as(&scene, issuer, &format!("-gencrl -out {issuer}.crl {arguments}"));
        scene.join("all.crl", &["root.crl", &format!("{issuer}.crl")]);
    };
    let listed = "sslmode=require PGSSLCRL=~/all.crl";
    publish("root", "-crlexts version2");
    scene.both_refuse(listed, 9, "no current and complete revocation list that \"CN=middle\"");
    scene.certify("impostor", None, &format!("{P256} -subj /CN=middle"));
    let expired = format!("-crl_lastupdate {PAST} -crl_nextupdate {PAST}");
    for (issuer, arguments) in [("impostor", ""), ("middle", &expired), ("middle", "-crlexts partial")] {
        publish(issuer, arguments);
        scene.both_refuse(listed, 9, "no current and complete revocation list");
    }
    publish("middle", "");
    scene.both_connect(listed, TLS13);
    scene.join("good.crl", &["middle.crl"]);
    scene.refuses("sslmode=require sslcrl=~/missing.crl", 2, "missing.crl");
    scene.refuses("sslmode=require sslcrl=~/root.crt", 2, "holds no revocation list");

    act_as(&scene, "middle", "-revoke server.crt");
    publish("middle", "");
    scene.both_refuse(listed, 9, "\"CN=server\" is revoked");
    fs::create_dir(scene.site.path("lists")).unwrap();
    for name in ["root.crl", "middle.crl"] {
        scene.join(&format!("lists/{name}"), &[name]);
    }
    scene.both_refuse("sslmode=require PGSSLCRLDIR=~/lists", 2, "openssl rehash");
    scene.openssl("rehash lists");
    scene.both_refuse("sslmode=require PGSSLCRLDIR=~/lists", 9, "\"CN=server\" is revoked");

    act_as(&scene, "root", "-revoke middle.crt");
    publish("root", "");
    scene.both_connect("sslmode=require", TLS13);
    scene.join(".postgresql/root.crl", &["root.crl", "good.crl"]);
    scene.both_refuse("sslmode=require", 9, "\"CN=middle\" is revoked");

    fs::remove_file(scene.site.path(".postgresql/root.crt")).unwrap();
    scene.refuses(listed, 2, "needs a root certificate");
}
