//! Picks single elements out of an answer, which may be XML of any shape, or no XML at all.

use std::borrow::Cow;

use quick_xml::Reader;
use quick_xml::events::{BytesStart, Event};

/// It puts up with a stray `&` or an unclosed tag, so that one odd item does not hide those after it.
pub(super) fn reader(xml: &str) -> Reader<&[u8]> {
    let mut reader = Reader::from_str(xml);
    reader.config_mut().allow_dangling_amp = true;
    reader.config_mut().check_end_names = false;
    reader
}

/// Reads on to the next opening tag. Returns `None` at the end, or where the XML is malformed.
pub(super) fn next_tag<'a>(reader: &mut Reader<&'a [u8]>) -> Option<BytesStart<'a>> {
    loop {
        match reader.read_event().ok()? {
            Event::Start(tag) => return Some(tag),
            Event::Eof => return None,
            _ => {}
        }
    }
}

/// The first element of this name, with its content still escaped.
pub(super) fn element<'a>(xml: &'a str, name: &str) -> Option<(BytesStart<'a>, Cow<'a, str>)> {
    let mut reader = reader(xml);
    let tag = std::iter::from_fn(|| next_tag(&mut reader)).find(|tag| tag.name().as_ref() == name.as_bytes())?;
    let content = reader.read_text(tag.name()).ok()?.decode().ok()?;
    Some((tag, content))
}

/// The text of the first element of this name.
pub(super) fn text(xml: &str, name: &str) -> Option<String> {
    let (_, content) = element(xml, name)?;
    // Some stores leave a bare `&` in a message, which is still worth showing.
    Some(quick_xml::escape::unescape(content.trim()).unwrap_or(content.trim().into()).into_owned())
}
