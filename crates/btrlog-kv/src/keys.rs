//! Keys as they are stored. The unnamed table takes keys of any bytes, which leaves no prefix for others. So all named
//! tables share a second tree, where a key is the table's name, a zero, and the user's key.

use crate::{ErrorKind, KEY_SIZE_MAX, Result, TABLE_NAME_SIZE_MAX};

pub const STORED_KEY_SIZE_MAX: usize = TABLE_NAME_SIZE_MAX + 1 + KEY_SIZE_MAX;

/// Which of the two trees a key is in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Keyspace {
    #[default]
    Unnamed,
    Named,
}

impl Keyspace {
    pub const ALL: [Keyspace; 2] = [Keyspace::Unnamed, Keyspace::Named];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key<'a> {
    pub space: Keyspace,
    pub bytes: &'a [u8],
}

impl<'a> Key<'a> {
    #[inline]
    pub fn unnamed(bytes: &'a [u8]) -> Result<Key<'a>> {
        check_key(bytes).map(|()| Key { space: Keyspace::Unnamed, bytes })
    }

    /// The table's name, if it has one, and the user's key. It is `None` if the name is malformed.
    pub fn split(self) -> Option<(Option<&'a str>, &'a [u8])> {
        if self.space == Keyspace::Unnamed {
            return Some((None, self.bytes));
        }
        let size = self.bytes.iter().position(|&byte| byte == 0)?;
        let name = str::from_utf8(&self.bytes[..size]).ok().filter(|name| is_table_name(name))?;
        Some((Some(name), &self.bytes[size + 1..]))
    }
}

/// A table, as what its stored keys start with. The default is the unnamed one.
#[derive(Clone, Debug, Default)]
pub struct Scope(Vec<u8>);

impl Scope {
    pub const UNNAMED: Scope = Scope(Vec::new());

    pub fn named(name: &str) -> Result<Scope> {
        if !is_table_name(name) {
            return Err(ErrorKind::Invalid.because(format!(
                "a table's name must be 1 to {TABLE_NAME_SIZE_MAX} bytes, without control characters: choose another"
            )));
        }
        Ok(Scope([name.as_bytes(), &[0]].concat()))
    }

    #[inline]
    pub fn prefix(&self) -> &[u8] {
        &self.0
    }

    /// Calls `body` with a user's key as it is stored, unless it is too long.
    #[inline]
    pub fn with_key<T>(&self, key: &[u8], body: impl FnOnce(Key<'_>) -> Result<T>) -> Result<T> {
        let unnamed = Key::unnamed(key)?;
        if self.0.is_empty() {
            return body(unnamed);
        }
        body(Key { space: Keyspace::Named, bytes: &[&self.0, key].concat() })
    }
}

fn is_table_name(name: &str) -> bool {
    (1..=TABLE_NAME_SIZE_MAX).contains(&name.len()) && !name.contains(char::is_control)
}

#[inline]
pub fn check_key(key: &[u8]) -> Result<()> {
    check_size("key", key.len(), KEY_SIZE_MAX, "shorten or hash it")
}

#[inline]
pub fn check_size(what: &str, size: usize, size_max: usize, advice: &str) -> Result<()> {
    if size > size_max {
        return Err(
            ErrorKind::Invalid.because(format!("the {what} has {size} bytes, and the most is {size_max}: {advice}"))
        );
    }
    Ok(())
}
