//! Changes as bytes: the key's size with the kind of change, the value's size plus one or 0 for none, the key, the value.

use crate::keys::{Key, Keyspace, STORED_KEY_SIZE_MAX, check_size};
use crate::span::Span;
use crate::{KEY_SIZE_MAX, Result, VALUE_SIZE_MAX};

/// These bits are above any key's size.
const NAMED: usize = 1 << 11;
/// The key is the start of a range that is deleted, and the value its end.
const RANGE: usize = 1 << 12;
/// A bound has up to two bytes more than a key.
const BOUND_SIZE_MAX: usize = STORED_KEY_SIZE_MAX + 2;

pub fn check_value(value: &[u8]) -> Result<()> {
    check_size("value", value.len(), VALUE_SIZE_MAX, "split it over several keys")
}

#[derive(Clone, Copy, Debug)]
pub enum Op<'a> {
    /// A put, or without a value a delete.
    Set(Key<'a>, Option<&'a [u8]>),
    /// A delete of the keys from the first up to the second.
    Clear(Key<'a>, Option<&'a [u8]>),
}

#[derive(Debug, Default)]
pub struct Batch(pub Vec<u8>);

impl Batch {
    #[inline]
    pub fn of(key: Key<'_>, value: Option<&[u8]>) -> Result<Batch> {
        value.map_or(Ok(()), check_value)?;
        let mut batch = Batch::default();
        batch.push(key, value);
        Ok(batch)
    }

    #[inline]
    pub fn push(&mut self, key: Key<'_>, value: Option<&[u8]>) {
        self.encode(0, key, value);
    }

    pub fn push_clear(&mut self, span: &Span) {
        if !span.is_empty() {
            self.encode(RANGE, span.first(), span.end.as_deref());
        }
    }

    fn encode(&mut self, kind: usize, Key { space, bytes: key }: Key<'_>, value: Option<&[u8]>) {
        self.0.reserve(6 + key.len() + value.map_or(0, <[u8]>::len));
        let kind = kind | if space == Keyspace::Named { NAMED } else { 0 };
        for mut size in [kind | key.len(), value.map_or(0, |value| value.len() + 1)] {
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

/// The changes of a batch. The bytes are known to be well formed.
#[derive(Clone, Debug)]
pub struct Ops<'a>(&'a [u8]);

impl<'a> Ops<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Ops<'a>> {
        let mut ops = Ops(bytes);
        while !ops.0.is_empty() {
            let is_sound = match ops.next()? {
                Op::Set(key, _) => key.split()?.1.len() <= KEY_SIZE_MAX,
                Op::Clear(start, end) => {
                    let is_end_sound = |end: &[u8]| start.bytes < end && end.len() <= BOUND_SIZE_MAX;
                    start.split()?.1.len() <= KEY_SIZE_MAX + 2 && end.is_none_or(is_end_sound)
                }
            };
            is_sound.then_some(())?;
        }
        Some(Ops(bytes))
    }

    /// The size of those that are left.
    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// The puts and the deletes of single keys.
    #[inline]
    pub fn sets(self) -> impl Iterator<Item = (Key<'a>, Option<&'a [u8]>)> {
        self.filter_map(|op| match op {
            Op::Set(key, value) => Some((key, value)),
            Op::Clear(..) => None,
        })
    }

    /// The ranges that are deleted.
    pub fn clears(self) -> impl Iterator<Item = Span> {
        self.filter_map(|op| match op {
            Op::Set(..) => None,
            Op::Clear(start, end) => Some(Span::between(start, end)),
        })
    }

    /// Reads a number in LEB128, of up to four bytes.
    #[inline]
    fn number(&mut self, max: usize) -> Option<usize> {
        let length = self.0.iter().take(4).position(|byte| byte & 0x80 == 0)? + 1;
        let size = self.0.split_off(..length)?.iter().rev().fold(0, |size, byte| size << 7 | usize::from(byte & 0x7f));
        (size <= max).then_some(size)
    }
}

impl<'a> Iterator for Ops<'a> {
    type Item = Op<'a>;

    #[inline]
    fn next(&mut self) -> Option<Op<'a>> {
        let head = self.number(RANGE | NAMED | BOUND_SIZE_MAX)?;
        let value_size = self.number(VALUE_SIZE_MAX + 1)?;
        let space = if head & NAMED == 0 { Keyspace::Unnamed } else { Keyspace::Named };
        let key = Key { space, bytes: self.0.split_off(..head & (NAMED - 1))? };
        let value = match value_size.checked_sub(1) {
            Some(size) => Some(self.0.split_off(..size)?),
            None => None,
        };
        Some(if head & RANGE == 0 { Op::Set(key, value) } else { Op::Clear(key, value) })
    }
}
