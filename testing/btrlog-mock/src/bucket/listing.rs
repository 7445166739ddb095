//! `ListObjectsV2`, and Azure's `List Blobs`.

use std::collections::HashMap;
use std::ops::Bound;

use quick_xml::escape::partial_escape as escape;

use super::{State, hash};
use crate::{Dialect, Reply};

const PAGE_SIZE_MAX: usize = 1000;

/// A key with its size, or a folder. Its name has no bucket in front.
type Item<'a> = (&'a str, Option<usize>);

/// A continuation token is `>` and the last name that was shown.
pub(super) fn page(state: &State, dialect: Dialect, bucket: &str, query: &str) -> Reply {
    let query: HashMap<_, _> = form_urlencoded::parse(query.as_bytes()).collect();
    let quirks = &state.quirks;
    let parameter = |name| query.get(name).map(|value| &**value);
    let prefix = parameter("prefix").unwrap_or_default();
    let [token, size, start] = match dialect {
        Dialect::Azure => ["marker", "maxresults", "startFrom"],
        _ => ["continuation-token", "max-keys", "start-after"],
    };
    let render = |items: &[Item<'_>], next| {
        let xml = if dialect == Dialect::Azure { render_azure(items, next) } else { render_s3(items, next) };
        Reply::Http { status: 200, headers: String::new(), body: xml.into() }
    };
    let resume = parameter(token).and_then(|token| token.strip_prefix('>'));
    if quirks.page_size_max.is_some() && resume.is_none() {
        return render(&[], Some(""));
    }
    let resume = resume.filter(|name| !name.is_empty());
    let size = parameter(size).and_then(|size| size.parse().ok()).unwrap_or(PAGE_SIZE_MAX);
    let size = size.min(quirks.page_size_max.unwrap_or(PAGE_SIZE_MAX)).max(1);
    let after = resume.or(parameter(start)).filter(|_| !quirks.lists_unordered).unwrap_or_default();

    let start = format!("{bucket}/{}", after.max(prefix));
    let whole_prefix = format!("{bucket}/{prefix}");
    let delimiter = parameter("delimiter").filter(|it| !it.is_empty());
    let mut previous = None;
    let items = (state.objects.range::<str, _>((Bound::Included(&*start), Bound::Unbounded)))
        .take_while(|(key, _)| key.starts_with(&whole_prefix))
        .filter(|(key, _)| !quirks.lists_stale || **key != state.last_written)
        .map(|(key, object)| {
            let name = &key[bucket.len() + 1..];
            match delimiter.and_then(|delimiter| Some(name[prefix.len()..].find(delimiter)? + delimiter.len())) {
                Some(end) => (&name[..prefix.len() + end], None),
                None => (name, Some(object.size())),
            }
        })
        .filter(|(name, _)| *name > after && previous.replace(*name) != Some(*name));
    let mut items: Vec<Item<'_>> = if quirks.lists_unordered {
        let mut items: Vec<_> = items.filter(|(name, _)| Some(rank(name)) > resume.map(rank)).collect();
        items.sort_by_cached_key(|(name, _)| rank(name));
        items
    } else {
        items.take(size + 1).collect()
    };
    let next = (items.len() > size).then(|| items[size - 1].0);
    items.truncate(size);
    render(&items, next)
}

fn rank(name: &str) -> (u64, &str) {
    (hash(name.as_bytes()), name)
}

fn render_s3(items: &[Item<'_>], next: Option<&str>) -> String {
    let mut xml = format!("<ListBucketResult><IsTruncated>{}</IsTruncated>", next.is_some());
    xml.extend(next.map(|name| format!("<NextContinuationToken>&gt;{}</NextContinuationToken>", escape(name))));
    xml.extend(items.iter().filter_map(|&(name, size)| {
        let key = escape(name);
        let size = size?;
        let time = "2026-01-01T00:00:00Z";
        Some(format!("<Contents><Key>{key}</Key><Size>{size}</Size><LastModified>{time}</LastModified></Contents>"))
    }));
    let folders = items.iter().filter(|(_, size)| size.is_none());
    xml.extend(folders.map(|&(name, _)| format!("<CommonPrefixes><Prefix>{}</Prefix></CommonPrefixes>", escape(name))));
    xml + "</ListBucketResult>"
}

fn render_azure(items: &[Item<'_>], next: Option<&str>) -> String {
    let fixed = "<Last-Modified>Thu, 01 Jan 2026 00:00:00 GMT</Last-Modified><Content-Type>x</Content-Type>";
    let blobs = items.iter().filter_map(|&(name, size)| {
        let properties = format!("<Properties>{fixed}<Content-Length>{}</Content-Length></Properties>", size?);
        Some(format!("<Blob><Name>{}</Name>{properties}</Blob>", escape(name)))
    });
    let folders = items.iter().filter(|(_, size)| size.is_none());
    let folders = folders.map(|&(name, _)| format!("<BlobPrefix><Name>{}</Name></BlobPrefix>", escape(name)));
    let items = blobs.chain(folders).collect::<String>();
    let next = next.map(|name| format!("&gt;{}", escape(name)));
    let next = next.unwrap_or_default();
    format!("<EnumerationResults><Blobs>{items}</Blobs><NextMarker>{next}</NextMarker></EnumerationResults>")
}
