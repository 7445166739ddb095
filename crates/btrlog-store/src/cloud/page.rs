//! Vets a page of a listing before `object_store` parses it.
//!
//! That would fail the whole page for one key such as `a//b`, show the folder marker `a/` as the object `a`, and take
//! any other XML or HTML for an empty listing.

use super::refusal::element;
use crate::key;

/// The elements that hold an item, in S3's dialect and in Azure's, each with the element that names it.
const OBJECTS: [(&str, &str); 2] = [("Contents", "Key"), ("Blob", "Name")];
const FOLDERS: [(&str, &str); 2] = [("CommonPrefixes", "Prefix"), ("BlobPrefix", "Name")];

/// The page without what other programs put in the bucket and no request could name.
pub(super) fn vet(page: &str) -> Result<String, &'static str> {
    if !page.contains("ListBucketResult") && !page.contains("EnumerationResults") {
        return Err("its answer is not a listing; check that the endpoint is an object store");
    }
    if element(page, "IsTruncated") == Some("true") && element(page, "NextContinuationToken").is_none_or(str::is_empty)
    {
        return Err("it cuts a listing short and does not say how to go on; use a store that has ListObjectsV2");
    }
    let page = OBJECTS.iter().fold(page.to_owned(), |page, tags| sift(&page, *tags, key::check));
    Ok(FOLDERS.iter().fold(page, |page, tags| sift(&page, *tags, key::check_prefix)))
}

fn sift(page: &str, (item, name): (&str, &str), check: fn(&str) -> Result<(), &'static str>) -> String {
    // An item whose name is not plain to see stays, since leaving out one of ours would be far worse than failing.
    let is_foreign = |item: &str| match element(item, name).filter(|name| !name.is_empty()) {
        Some(name) => !quick_xml::escape::unescape(name).is_ok_and(|name| check(&name).is_ok()),
        // Azure's form for a name that XML cannot carry.
        None => item.contains("<Name Encoded=\"true\">"),
    };
    let (start, end) = (format!("<{item}>"), format!("</{item}>"));
    let pieces = page.split_inclusive(&end).map(|piece| match piece.split_once(&start) {
        Some((before, item)) if is_foreign(item) => before,
        _ => piece,
    });
    pieces.collect()
}
