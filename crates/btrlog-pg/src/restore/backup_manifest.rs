//! Telling `pg_verifybackup` of the files that a restore itself has written.
//!
//! The server's `backup_manifest` has a line for each file, and a last line with the SHA-256 of all before it.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::Path;

use ring::digest::{Context, SHA256};

use super::directory::create_file;
use crate::{Error, Result};

const NAME: &str = "backup_manifest";
const LINE_SIZE_MAX: u64 = 64 << 10;
const ENTRY_START: &str = "{ \"Path\": \"";

fn is_written_by_restore(name: &str) -> bool {
    name == "postgresql.conf" || name.starts_with("btrlog.") && !name.contains('/')
}

fn hexadecimal(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn escaped(text: &str) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}

fn own_entries(data: &Path) -> io::Result<Vec<String>> {
    let mut entries = Vec::new();
    for entry in fs::read_dir(data)? {
        let entry = entry?;
        let name = entry.file_name();
        let Some(name) = name.to_str().filter(|it| is_written_by_restore(it)) else { continue };
        if entry.file_type()?.is_file() {
            let mut digest = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi);
            let size = io::copy(&mut File::open(entry.path())?, &mut digest)?;
            let (name, checksum) = (escaped(name), hexadecimal(&(digest.finalize() as u32).to_le_bytes()));
            let fields = format!(r#""Size": {size}, "Checksum-Algorithm": "CRC32C", "Checksum": "{checksum}""#);
            entries.push(format!("{ENTRY_START}{name}\", {fields} }}"));
        }
    }
    Ok(entries)
}

/// `inner` has the tablespaces that lie within `data`, whose files `pg_verifybackup` meets under two names.
pub fn amend(data: &Path, inner: &[(u32, &str)]) -> Result<()> {
    let path = data.join(NAME);
    let amended = match File::open(&path) {
        // A backup of format 1 has none.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        opened => opened.and_then(|old| {
            // Nothing starts from this directory before it is finished, so the file need not be replaced atomically.
            fs::remove_file(&path)?;
            let mut new = BufWriter::new(create_file(&path)?);
            rewrite(BufReader::new(old), &mut new, own_entries(data)?, inner).and_then(|()| new.flush())
        }),
    };
    amended.map_err(Error::file("amend", &path))
}

fn rewrite(mut old: impl BufRead, mut new: impl Write, mut own: Vec<String>, inner: &[(u32, &str)]) -> io::Result<()> {
    let aliases: Vec<_> = inner.iter().map(|(oid, path)| (format!("pg_tblspc/{oid}/"), escaped(path))).collect();
    let mut digest = Context::new(&SHA256);
    let mut put = |text: &str| {
        digest.update(text.as_bytes());
        new.write_all(text.as_bytes())
    };
    // Between the brackets of the files, it is what must come before the next entry.
    let mut separator = None;
    loop {
        let mut line = String::new();
        if (&mut old).take(LINE_SIZE_MAX).read_line(&mut line)? == 0 {
            return Err(io::Error::other("it ends too early"));
        }
        match &mut separator {
            None if line.starts_with("\"Manifest-Checksum\"") => break,
            None => {
                put(&line)?;
                separator = line.starts_with("\"Files\"").then_some("");
            }
            Some(next) if line.starts_with(']') => {
                own.drain(..).try_for_each(|entry| put(&format!("{}{entry}", std::mem::replace(next, ",\n"))))?;
                put(&format!("\n{line}"))?;
                separator = None;
            }
            Some(next) => {
                let entry = line.trim_end_matches([',', '\n']);
                let named = entry.strip_prefix(ENTRY_START).unwrap_or_default();
                if named.split_once('"').is_some_and(|(name, _)| is_written_by_restore(name)) {
                    continue;
                }
                put(std::mem::replace(next, ",\n"))?;
                put(entry)?;
                for (link, path) in &aliases {
                    named.strip_prefix(link).map(|rest| put(&format!(",\n{ENTRY_START}{path}/{rest}"))).transpose()?;
                }
            }
        }
    }
    writeln!(new, "\"Manifest-Checksum\": \"{}\"}}", hexadecimal(digest.finish().as_ref()))
}
