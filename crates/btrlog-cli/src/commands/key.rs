//! `key`.

use std::io;
use std::path::{Path, PathBuf};

use btrlog::ErrorKind;
use btrlog_proto::KeyId;
use btrlog_proto::admin::Amendment;
use btrlog_proto::format::name::Prefix;
use btrlog_proto::limits::SECRETS_MAX;
use btrlog_proto::secure::{KEY_FILE_SIZE_MAX, KeyFile, Rights, Secret, Secrets};
use clap::Subcommand;
use serde_json::{Value, json};

use crate::amend::amend;
use crate::failure::{Failure, Result};
use crate::options::Global;

#[derive(Debug, Subcommand)]
pub enum Key {
    /// Make a cluster's secret, for the nodes' --secret
    Init {
        /// The new file
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
    /// Make a client's key from the secret; this needs neither the store nor the nodes
    Issue {
        /// The cluster's secret
        #[arg(long, value_name = "FILE")]
        secret: PathBuf,
        /// The logs that the key is for: shop/ is those under it, shop also the log of that name, and "" is all
        #[arg(long, value_parser = Prefix::new, allow_hyphen_values = true)]
        prefix: Prefix,
        /// Any of read, write and admin; each includes those before it
        #[arg(long, value_name = "LIST")]
        rights: Rights,
        /// The new file
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
        /// Replace the key in that file; running clients take the new one within a second
        #[arg(long)]
        replace: bool,
    },
    /// Add a new secret to the file; keys are then issued from that one
    Rotate {
        /// The cluster's secret
        #[arg(long, value_name = "FILE")]
        secret: PathBuf,
    },
    /// Make the nodes refuse a key, or a secret and all its keys
    Revoke {
        /// A key's file or id, or a secret's fingerprint
        #[arg(value_name = "FILE_OR_ID")]
        target: PathBuf,
        /// The cluster's secret, in place of an admin's --key
        #[arg(long, value_name = "FILE")]
        secret: Option<PathBuf>,
        /// Even with no key at hand, and even a secret that a node cannot do without
        #[arg(long)]
        force: bool,
    },
    /// Print what a key allows, or a secret's fingerprints
    Show {
        /// A key's or a secret's file
        file: PathBuf,
    },
}

impl Key {
    pub fn run(self, global: &Global) -> Result<()> {
        match self {
            Key::Init { out } => save(global, &out, &KeyFile::Secrets(Secrets(vec![Secret::generate()])), Mode::Create),
            Key::Issue { secret, prefix, rights, out, replace } => {
                let Secrets(secrets) = read("secret", &secret)?.into_secrets(&secret)?;
                let replaced = match (replace && out.exists()).then(|| read("key", &out)).transpose()? {
                    Some(KeyFile::Secrets(_)) => {
                        let message = "it holds a secret, and was not replaced; give another --out";
                        return Err(Failure::new(ErrorKind::Conflict, message).about(out.display()));
                    }
                    Some(KeyFile::Key(key)) => Some(key.scope.id),
                    None => None,
                };
                let newest = secrets.last().expect("a file has a secret");
                save(
                    global,
                    &out,
                    &KeyFile::Key(newest.issue(rights, prefix)),
                    replaced.map_or(Mode::Create, Mode::ReplaceKey),
                )
            }
            Key::Rotate { secret } => {
                let Secrets(mut secrets) = read("secret", &secret)?.into_secrets(&secret)?;
                if secrets.len() == SECRETS_MAX {
                    let message = format!("it has {SECRETS_MAX} secrets, which is the most; delete the revoked ones");
                    return Err(Failure::new(ErrorKind::Invalid, message).about(secret.display()));
                }
                secrets.push(Secret::generate());
                save(global, &secret, &KeyFile::Secrets(Secrets(secrets)), Mode::Rewrite)
            }
            Key::Revoke { target, secret, force } => {
                let id = id_of(&target)?;
                let global = &Global { key: secret.map(Into::into).or(global.key.clone()), ..global.clone() };
                let (_, unconfirmed) = amend(global, Amendment::Revoke { id, force }, force)?;
                global.report(json!({ "revoked": id, "unconfirmed": unconfirmed }), format!("revoked {id}"))
            }
            Key::Show { file } => {
                let (json, text) = describe(&read("key", &file)?);
                global.report(json, text)
            }
        }
    }
}

fn read(kind: &str, path: &Path) -> Result<KeyFile> {
    Ok(KeyFile::from_read(kind, path, btrlog_io::read_private(path, KEY_FILE_SIZE_MAX))?)
}

fn id_of(target: &Path) -> Result<KeyId> {
    if let Some(id) = target.to_str().and_then(|text| text.parse().ok()) {
        return Ok(id);
    }
    // A key that has leaked may well be open to others.
    let file = KeyFile::from_read("key", target, btrlog_io::read_small(target, KEY_FILE_SIZE_MAX))?;
    match file {
        KeyFile::Key(key) => Ok(key.scope.id),
        KeyFile::Secrets(_) => {
            let message =
                "it holds a secret; to revoke that and all its keys, give its fingerprint from `btrlog key show`";
            Err(Failure::new(ErrorKind::Invalid, message).about(target.display()))
        }
    }
}

fn describe(file: &KeyFile) -> (Value, String) {
    match file {
        KeyFile::Secrets(secrets) => {
            let all = secrets.fingerprints();
            let (newest, older) = all.split_last().expect("a file has a secret");
            let older: String = older.iter().rev().map(|it| format!(", and before it {it}")).collect();
            (json!({ "kind": "secret", "fingerprint": newest, "fingerprints": all }), format!("secret {newest}{older}"))
        }
        KeyFile::Key(key) => {
            let id = key.scope.id;
            let rights = key.scope.rights.to_string();
            let prefix = &key.scope.prefix;
            let logs = if prefix.is_empty() { "all logs".into() } else { prefix.describe() };
            (
                json!({ "kind": "key", "id": id, "rights": rights, "prefix": prefix, "fingerprint": key.secret }),
                format!("key {id}, to {rights} {logs}, from secret {}", key.secret),
            )
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Create,
    Rewrite,
    /// Nothing else remembers the old key, which still has to be revoked.
    ReplaceKey(KeyId),
}

fn save(global: &Global, path: &Path, file: &KeyFile, mode: Mode) -> Result<()> {
    btrlog_io::write_private(path, file.encode().as_bytes(), mode != Mode::Create).map_err(|error| {
        let failure = match (error.kind(), file) {
            (io::ErrorKind::AlreadyExists, KeyFile::Key(_)) => {
                Failure::new(ErrorKind::Conflict, "it exists already; give another --out, or --replace")
            }
            (io::ErrorKind::AlreadyExists, _) => {
                Failure::new(ErrorKind::Conflict, "it exists already; give another --out, or see `btrlog key rotate`")
            }
            _ => Failure::new(ErrorKind::Other, format!("it cannot be written: {error}; give another path")),
        };
        failure.about(path.display())
    })?;
    let (mut json, mut text) = describe(file);
    if let Mode::ReplaceKey(old) = mode {
        json["replaced"] = json!(old);
        text += &format!("; the old key works until `btrlog key revoke {old}`");
    }
    json["file"] = path.to_string_lossy().into();
    global.report(json, format!("{} holds {text}", path.display()))
}
