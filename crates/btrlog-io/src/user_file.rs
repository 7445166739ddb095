//! Paths that users give, and small files that they write.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

/// Replaces a leading `~`, which no shell does after `--flag=`, in quotes, or in a unit file's variable.
pub fn expand_home(path: &Path, home: Option<&OsStr>) -> Result<PathBuf, &'static str> {
    let Ok(rest) = path.strip_prefix("~") else { return Ok(path.into()) };
    let home = home.filter(|home| !home.is_empty()).ok_or("it starts with ~ but HOME is not set")?;
    Ok(Path::new(home).components().chain(rest.components()).collect())
}

/// Refuses a file that has more than `size_max` bytes.
pub fn read_small(path: &Path, size_max: usize) -> io::Result<Vec<u8>> {
    read_bounded(File::open(path)?, size_max)
}

/// Reads up to 1 MiB of text, which is UTF-8 unless a byte order mark says that it is UTF-16.
pub fn read_text(path: &Path) -> io::Result<String> {
    let bytes = read_small(path, 1 << 20).map_err(|error| match error.raw_os_error() {
        Some(_) => io::Error::other(format!("it cannot be read: {error}; check the path")),
        None => error,
    })?;
    decode_text(&bytes).map(Cow::into_owned)
}

/// Takes UTF-8, or the encoding that a byte order mark names.
pub fn decode_text(bytes: &[u8]) -> io::Result<Cow<'_, str>> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // No text has a NUL, and a file with them would match nothing that is looked for in it.
    if is_malformed || text.contains('\0') {
        return Err(io::Error::other("it is not UTF-8 text; save it as UTF-8"));
    }
    Ok(text)
}

pub(crate) fn read_bounded(file: File, size_max: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if file.take(size_max as u64 + 1).read_to_end(&mut bytes)? > size_max {
        let limit = if size_max < 1 << 20 { format!("{size_max} bytes") } else { format!("{} MiB", size_max >> 20) };
        return Err(io::Error::other(format!("it is larger than {limit}; check the path")));
    }
    Ok(bytes)
}
