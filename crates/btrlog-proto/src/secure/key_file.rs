//! Secrets and keys as text. No error here repeats anything that it has read.

use std::io;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use super::{Key, Keyring, Scope, Secret, Secrets};
use crate::format::codec::Input;
use crate::limits::SECRETS_MAX;
use crate::{ErrorKind, KeyId, Result};

pub const KEY_FILE_SIZE_MAX: usize = 64 << 10;
const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeyFile {
    Secrets(Secrets),
    Key(Key),
}

fn line(kind: &str, payload: &[u8]) -> String {
    let checked = [payload, &crc_fast::crc32_iscsi(payload).to_le_bytes()].concat();
    format!("btrlog-{kind}-{VERSION}:{}\n", BASE64_URL_SAFE_NO_PAD.encode(checked))
}

fn parse_line(line: &str) -> Result<KeyFile, &'static str> {
    const FOREIGN: &str = "is neither a btrlog key nor a secret; make one with `btrlog key`";
    const DAMAGED: &str = "is damaged or cut short; copy the file again";
    let (tag, text) = line.strip_prefix("btrlog-").and_then(|rest| rest.split_once(':')).ok_or(FOREIGN)?;
    let (kind, version) = tag.split_once('-').filter(|(kind, _)| matches!(*kind, "key" | "secret")).ok_or(FOREIGN)?;
    match version.parse::<u32>() {
        Ok(VERSION) => {}
        Ok(version) if version > VERSION => return Err("has a format that is newer than this btrlog: upgrade"),
        _ => return Err(FOREIGN),
    }
    let bytes = BASE64_URL_SAFE_NO_PAD.decode(text).map_err(|_| DAMAGED)?;
    let (payload, checksum) = bytes.split_last_chunk().ok_or(DAMAGED)?;
    let mut input = Input(payload);
    let mut parse = || match kind {
        "secret" => Some(KeyFile::Secrets(Secrets(vec![Secret::from_bytes(input.array()?)]))),
        _ => {
            let material = input.array()?;
            let secret = KeyId(input.u64()?);
            Some(KeyFile::Key(Key { material, secret, scope: Scope::decode(&mut input)? }))
        }
    };
    parse().filter(|_| input.0.is_empty() && crc_fast::crc32_iscsi(payload).to_le_bytes() == *checksum).ok_or(DAMAGED)
}

impl KeyFile {
    pub fn encode(&self) -> String {
        match self {
            KeyFile::Secrets(Secrets(secrets)) => {
                let one = |it: &Secret| format!("# secret {}\n{}", it.fingerprint(), line("secret", &it.material));
                secrets.iter().map(one).collect()
            }
            KeyFile::Key(Key { secret, scope, material }) => {
                let payload = [material.as_slice(), &secret.0.to_le_bytes(), &scope.encode()].concat();
                format!("# key {}: {} {:?}\n{}", scope.id, scope.rights, scope.prefix, line("key", &payload))
            }
        }
    }

    /// Takes the outcome of reading the file at `path`, which should hold this `kind` of thing.
    pub fn from_read(kind: &str, path: &Path, bytes: io::Result<Vec<u8>>) -> Result<KeyFile> {
        if ["btrlog-key-1:", "btrlog-secret-1:"].iter().any(|tag| path.to_string_lossy().contains(tag)) {
            let message = format!("a {kind} was given in place of its file's path; put it in a file with mode 600");
            return Err(ErrorKind::Invalid.because(message));
        }
        let bytes = bytes.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => {
                ErrorKind::NotFound.because("it does not exist; check the path, or make one with `btrlog key`")
            }
            io::ErrorKind::Other => ErrorKind::Invalid.because(error.to_string()),
            _ => ErrorKind::Invalid
                .because(format!("it cannot be read: {error}; check the path and its owner"))
                .caused_by(error),
        });
        let file = bytes.and_then(|bytes| KeyFile::decode(&bytes));
        file.map_err(|error| error.within(format_args!("{kind} file {}", path.display())))
    }

    pub fn into_secrets(self, path: &Path) -> Result<Secrets> {
        let KeyFile::Secrets(secrets) = self else {
            let message = format!("{} holds a client's key; give the secret from `btrlog key init`", path.display());
            return Err(ErrorKind::Invalid.because(message));
        };
        Ok(secrets)
    }

    pub fn decode(bytes: &[u8]) -> Result<KeyFile> {
        let invalid = |message: String| ErrorKind::Invalid.because(message);
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let mut found = None;
        for (number, line) in (1..).zip(text.lines().map(str::trim)) {
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let next = parse_line(line).map_err(|problem| invalid(format!("line {number} {problem}")))?;
            match (&mut found, next) {
                (None, next) => found = Some(next),
                (Some(KeyFile::Secrets(Secrets(all))), KeyFile::Secrets(Secrets(next))) if all.len() < SECRETS_MAX => {
                    all.retain(|secret| !next.contains(secret));
                    all.extend(next);
                }
                _ => {
                    let message =
                        format!("line {number} is one too many: keep one key, or up to {SECRETS_MAX} secrets");
                    return Err(invalid(message));
                }
            }
        }
        found.ok_or_else(|| invalid("it holds no key and no secret; make one with `btrlog key`".into()))
    }

    /// Whoever has the secret may use it as a key to everything.
    pub fn keyring(&self) -> Keyring {
        match self {
            KeyFile::Secrets(secrets) => secrets.keyring(),
            KeyFile::Key(key) => Keyring(vec![key.clone()]),
        }
    }
}
