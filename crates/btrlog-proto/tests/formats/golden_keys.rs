//! The exact text of key files, and the derivation of keys. The expected values follow `docs/understanding/formats.md`,
//! and were computed with another implementation of HMAC.

use btrlog_proto::KeyId;
use btrlog_proto::format::document::Document;
use btrlog_proto::format::name::Prefix;
use btrlog_proto::format::quota::Quota;
use btrlog_proto::format::registry::Registry;
use btrlog_proto::secure::{KeyFile, Rights, Scope, Secrets};

use crate::{rig, samples};

const SECRET: &str = "# secret 532c4b7fb749af64
btrlog-secret-1:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh9Oed1G
";
const KEY: &str = "# key 0000000000000007: write \"a/\"
btrlog-key-1:3BYRi22c1Sy0-CMmOFG91-bQ4sJW6YbcJ6LiFD4nFwJkr0m3f0ssUwcAAAAAAAAAAQJhL2JUscw
";

#[test]
fn a_secret_and_a_key() {
    let scope = Scope { id: KeyId(7), rights: Rights::Write, prefix: Prefix::new("a/").unwrap() };
    let (secret, key) = (KeyFile::Secrets(Secrets(vec![rig::secret()])), KeyFile::Key(rig::secret().key_for(scope)));
    for (file, golden) in [(secret, SECRET), (key, KEY)] {
        assert_eq!(file.encode(), golden);
        assert!(!format!("{file:?}").contains("material"));
        assert_eq!(KeyFile::decode(golden.as_bytes()), Ok(file));
    }
}

#[test]
fn a_registry_with_secrets_revocations_and_limits() {
    let mut registry = samples::registry();
    registry.nodes.truncate(1);
    registry.nodes[0].secrets = vec![KeyId(1), KeyId(2)];
    registry.revoked.insert(KeyId(1));
    registry.limits.insert(Prefix::new("a/").unwrap(), Quota { logs: Some(3), ..Quota::default() });
    let encoded = registry.encode();
    let golden = concat!(
        r#""secrets":["0000000000000001","0000000000000002"]}],"revoked":["0000000000000001"],"limits":{"a/":"#,
        r#"{"logs":3,"appends_per_second":null,"bytes_per_second":null,"unarchived_bytes":null}},"#,
        r#""mark":"000000000000001f"}"#,
        "\n"
    );
    assert!(encoded.ends_with(golden.as_bytes()), "{encoded:?}");
    assert_eq!(Registry::decode("it", &encoded), Ok(registry));
}
