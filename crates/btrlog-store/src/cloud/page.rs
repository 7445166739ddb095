//! Checks a page of a listing before `object_store` parses it.
//!
//! That would fail the whole page for one key such as `a//b`, show the folder marker `a/` as the object `a`, and take
//! any other XML or HTML for an empty listing.

use super::xml;
use crate::key;

type Check = fn(&str) -> Result<(), &'static str>;

/// Returns the page without what other programs put in the bucket and no request could name.
pub(super) fn filter(page: &str) -> Result<String, &'static str> {
    if !page.contains("ListBucketResult") && !page.contains("EnumerationResults") {
        return Err("its answer is not a listing; check that the endpoint is an object store");
    }
    let is_truncated = xml::text(page, "IsTruncated").is_some_and(|flag| flag == "true");
    if is_truncated && xml::text(page, "NextContinuationToken").is_none_or(|token| token.is_empty()) {
        return Err("it cuts a listing short and does not say how to go on; use a store that has ListObjectsV2");
    }
    let mut reader = xml::reader(page);
    let mut kept = String::new();
    let mut copied_to = 0;
    // Whatever is malformed stays in the page, for `object_store` to fail on.
    while let Some(tag) = xml::next_tag(&mut reader) {
        let (name, check): (_, Check) = match tag.name().as_ref() {
            b"Contents" => ("Key", key::check),
            b"CommonPrefixes" => ("Prefix", key::check_prefix),
            // These two are Azure's.
            b"Blob" => ("Name", key::check),
            b"BlobPrefix" => ("Name", key::check_prefix),
            _ => continue,
        };
        // Offsets come from what is left to read, since the reader's own count leaves out Azure's byte order mark.
        let start = page.len() - reader.get_ref().len() - tag.len() - "<>".len();
        if reader.read_to_end(tag.name()).is_err() {
            break;
        }
        let end = page.len() - reader.get_ref().len();
        if is_foreign(&page[start..end], name, check) {
            kept += &page[copied_to..start];
            copied_to = end;
        }
    }
    Ok(kept + &page[copied_to..])
}

/// An item whose name is not plain to see stays, since leaving out one of ours would be far worse than failing.
fn is_foreign(item: &str, name: &str, check: Check) -> bool {
    let Some((tag, name)) = xml::element(item, name) else { return false };
    // This is how Azure marks a name that XML cannot carry.
    if tag.try_get_attribute("Encoded").ok().flatten().is_some_and(|flag| *flag.value == *b"true") {
        return true;
    }
    let is_plain = !name.is_empty() && !name.contains('<');
    is_plain && !quick_xml::escape::unescape(&name).is_ok_and(|name| check(&name).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_foreign_items_are_cut_out() {
        let page = |names: &[&str]| {
            let blobs: String = names.iter().map(|name| format!("<Blob>{name}</Name><Properties/></Blob>")).collect();
            format!("\u{feff}<?xml version=\"1.0\"?>\n<EnumerationResults> <Blobs>{blobs}</Blobs></EnumerationResults>")
        };
        let ours = ["<Name>é&amp;/b", "<Name><![CDATA[c]]>"];
        let all = ["<Name>a//b", ours[0], "<Name Encoded=\"true\">%01", "<Name>a&b", ours[1], "<Name>d/"];
        assert_eq!(filter(&page(&all)), Ok(page(&ours)));
    }
}
