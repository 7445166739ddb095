//! Key files: making them, reading them, and keeping them secret.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::harness::cluster::{Cluster, Setup};

fn without_nodes() -> Cluster {
    let cluster = Cluster::start_with(Setup::AUTO.secure(), 0, "");
    cluster.run("key issue --secret secret --prefix a/ --rights read,write --out a.key").quiet();
    cluster
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

/// What follows the colon in the file's last line.
pub fn material(cluster: &Cluster, file: &str) -> String {
    let text = fs::read_to_string(cluster.directory.path().join(file)).unwrap();
    text.trim_end().rsplit_once(':').unwrap().1.to_owned()
}

fn write(cluster: &Cluster, file: &str, bytes: impl AsRef<[u8]>) {
    let path = cluster.directory.path().join(file);
    fs::write(&path, bytes).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
}

#[test]
fn files_are_private_and_never_replaced_by_accident() {
    let cluster = without_nodes();
    let (root, before) = (cluster.directory.path(), material(&cluster, "secret"));
    assert_eq!([mode(&root.join("secret")), mode(&root.join("a.key"))], [0o600; 2]);
    cluster.run("key init --out secret").exits(4, "exists already");
    let issue = "key issue --secret secret --prefix a/ --rights read";
    cluster.run(&format!("{issue} --out a.key")).exits(4, "--replace");
    cluster.run(&format!("{issue} --out secret --replace")).exits(4, "holds a secret");
    cluster.run("key issue --secret a.key --prefix a/ --rights read --out b.key").exits(2, "holds a client's key");
    cluster.run("key issue --secret secret --prefix a/ --rights root --out b.key").exits(2, "read, write and admin");
    cluster.run("key issue --secret secret --prefix a --rights read --out new/b.key").quiet();
    assert_eq!(material(&cluster, "secret"), before);

    fs::set_permissions(root.join("a.key"), Permissions::from_mode(0o640)).unwrap();
    let old = cluster.json("key show a.key")["id"].clone();
    assert_eq!(cluster.json(&format!("{issue} --out a.key --replace"))["replaced"], old);
    let shown = cluster.json("key show a.key");
    assert!(shown["rights"] == "read" && shown["prefix"] == "a/" && mode(&root.join("a.key")) == 0o640, "{shown}");
    fs::set_permissions(root.join("a.key"), Permissions::from_mode(0o644)).unwrap();
    cluster.run("list --key a.key").exits(2, "chmod 600");
    fs::set_permissions(root.join("secret"), Permissions::from_mode(0o604)).unwrap();
    cluster.run("node --dir node").exits(2, "chmod 600");
    assert!(!fs::read_dir(root).unwrap().any(|entry| entry.unwrap().file_name().to_string_lossy().contains("draft")));
}

#[test]
fn a_key_survives_editors_and_no_error_repeats_it() {
    let cluster = without_nodes();
    let (key, id) = (material(&cluster, "a.key"), cluster.json("key show a.key")["id"].clone());
    for text in [format!("\u{feff}btrlog-key-1:{key}"), format!("# ours\r\n\r\n  btrlog-key-1:{key} \r\n")] {
        write(&cluster, "copy", text);
        assert_eq!(cluster.json("key show copy")["id"], id);
    }
    let utf_16 =
        format!("\u{feff}btrlog-key-1:{key}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    write(&cluster, "copy", utf_16);
    assert_eq!(cluster.json("key show copy")["id"], id);
    let (head, tail) = key.split_at(20);
    for (text, message) in [
        (format!("btrlog-key-1:{}", &key[..key.len() - 4]), "line 1 is damaged"),
        (format!("\nbtrlog-key-1:{tail}{head}"), "line 2 is damaged"),
        (format!("btrlog-key-1:{head}\n{tail}"), "line 1 is damaged"),
        (format!("btrlog-key-2:{key}"), "upgrade"),
        (key.clone(), "neither a btrlog key"),
        (format!("btrlog-key-1:{key}\nbtrlog-key-1:{key}"), "one too many"),
        (String::new(), "holds no key"),
        (key.repeat(2000), "larger than 65536 bytes"),
    ] {
        write(&cluster, "copy", text);
        let outcome = cluster.run("list --key copy");
        outcome.exits(2, message);
        assert!(!outcome.stderr.contains(head) && !outcome.stderr.contains(&tail[..20]), "{}", outcome.stderr);
    }
    let outcome = cluster.run(&format!("list --key btrlog-key-1:{key}"));
    outcome.exits(2, "in place of its file's path");
    assert!(!outcome.stderr.contains(head));
    cluster.run("list --key absent").exits(9, "absent: it does not exist");
}

#[test]
fn a_node_listens_beyond_loopback_only_with_a_secret_or_when_told_to() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    // This address is reserved, so a node that gets past the check fails to bind it.
    let node = "node --memory-only --dir node --listen 240.0.0.1:7400";
    cluster.run("key init --out secret").quiet();
    cluster.run(node).exits(2, "give --secret");
    cluster.run("node --memory-only --dir node --listen [::]:0 --advertise ::1").exits(2, "give --secret");
    cluster.run(&format!("{node} --insecure")).exits(2, "cannot listen on");
    cluster.run(&format!("{node} --secret secret")).exits(2, "cannot listen on");
}
