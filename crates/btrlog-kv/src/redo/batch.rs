//! Puts and deletes as bytes: the key's size, the value's size plus one or 0 for a delete, the key, the value.

use crate::{ErrorKind, KEY_SIZE_MAX, Result, VALUE_SIZE_MAX};

pub fn check_key(key: &[u8]) -> Result<()> {
    check_size("key", key.len(), KEY_SIZE_MAX, "shorten or hash it")
}

pub fn check_value(value: &[u8]) -> Result<()> {
    check_size("value", value.len(), VALUE_SIZE_MAX, "split it over several keys")
}

#[inline]
fn check_size(what: &str, size: usize, size_max: usize, advice: &str) -> Result<()> {
    if size > size_max {
        return Err(
            ErrorKind::Invalid.because(format!("the {what} has {size} bytes, and the most is {size_max}: {advice}"))
        );
    }
    Ok(())
}

#[derive(Debug, Default)]
pub struct Batch(pub Vec<u8>);

impl Batch {
    pub fn of(key: &[u8], value: Option<&[u8]>) -> Result<Batch> {
        check_key(key)?;
        value.map_or(Ok(()), check_value)?;
        let mut batch = Batch::default();
        batch.push(key, value);
        Ok(batch)
    }

    pub fn push(&mut self, key: &[u8], value: Option<&[u8]>) {
        self.0.reserve(6 + key.len() + value.map_or(0, <[u8]>::len));
        for mut size in [key.len(), value.map_or(0, |value| value.len() + 1)] {
            while size >= 0x80 {
                self.0.push(size as u8 | 0x80);
                size >>= 7;
            }
            self.0.push(size as u8);
        }
        self.0.extend_from_slice(key);
        self.0.extend_from_slice(value.unwrap_or_default());
    }

    pub fn ops(&self) -> Ops<'_> {
        Ops(&self.0)
    }
}

/// Each key with its new value. The bytes are known to be well formed.
#[derive(Clone, Debug)]
pub struct Ops<'a>(&'a [u8]);

impl<'a> Ops<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Ops<'a>> {
        let mut ops = Ops(bytes);
        while !ops.0.is_empty() {
            ops.next()?;
        }
        Some(Ops(bytes))
    }

    /// Reads a size in LEB128, of up to four bytes.
    fn size(&mut self, size_max: usize) -> Option<usize> {
        let length = self.0.iter().take(4).position(|byte| byte & 0x80 == 0)? + 1;
        let size = self.0.split_off(..length)?.iter().rev().fold(0, |size, byte| size << 7 | usize::from(byte & 0x7f));
        (size <= size_max).then_some(size)
    }
}

impl<'a> Iterator for Ops<'a> {
    type Item = (&'a [u8], Option<&'a [u8]>);

    fn next(&mut self) -> Option<Self::Item> {
        let key_size = self.size(KEY_SIZE_MAX)?;
        let value_size = self.size(VALUE_SIZE_MAX + 1)?;
        let key = self.0.split_off(..key_size)?;
        match value_size.checked_sub(1) {
            Some(size) => Some((key, Some(self.0.split_off(..size)?))),
            None => Some((key, None)),
        }
    }
}
