//! Reads a store's URL.

use std::path::{Path, PathBuf};

use crate::{Failure, FailureKind, failure, key};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Provider {
    S3,
    Google,
    Azure,
}

impl Provider {
    /// The failure of a build that has left this provider out.
    pub fn not_built_in(self) -> Failure {
        let feature = match self {
            Provider::S3 => "s3",
            Provider::Google => "gcs",
            Provider::Azure => "azure",
        };
        let message = format!("this program was built without btrlog's cargo feature `{feature}`; build it with that");
        failure(FailureKind::Invalid, message)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Bucket {
    pub provider: Provider,
    pub name: String,
    /// Empty, or ends in a slash.
    pub prefix: String,
}

impl Bucket {
    pub fn url(&self) -> String {
        let scheme = match self.provider {
            Provider::S3 => "s3",
            Provider::Google => "gs",
            Provider::Azure => "az",
        };
        format!("{scheme}://{}/{}", self.name, self.prefix).trim_end_matches('/').to_owned()
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Location {
    Directory(PathBuf),
    Bucket(Bucket),
}

pub(crate) fn parse(url: &str, home: Option<&str>) -> Result<Location, Failure> {
    // The URL itself is not repeated: a mistaken one may hold a password.
    locate(url, home).map_err(|cause| {
        let forms = "a directory, file:///path, s3://bucket/prefix, gs://bucket/prefix or az://container/prefix";
        failure(FailureKind::Invalid, format!("invalid store URL: {cause}; use {forms}"))
    })
}

/// Whether opening this store would create it.
pub fn is_missing_directory(url: &str) -> bool {
    let location = locate(url, std::env::var("HOME").ok().as_deref());
    matches!(location, Ok(Location::Directory(path)) if path.try_exists().is_ok_and(|exists| !exists))
}

fn locate(url: &str, home: Option<&str>) -> Result<Location, String> {
    if url.trim().is_empty() {
        return Err("it is empty".into());
    }
    // Files of variables leave these behind, and the result would be another store, with no nodes and no logs.
    let is_stray = |c: char| c.is_whitespace() || "\"'".contains(c);
    if url.starts_with(is_stray) || url.ends_with(is_stray) {
        return Err(
            "it starts or ends with a blank, a line end or a quote (if that is meant, put ./ before or / after)".into(),
        );
    }
    if let Some((scheme, rest)) = url.split_once(':').filter(|(scheme, _)| !scheme.contains('/')) {
        match (scheme.to_ascii_lowercase().as_str(), rest.strip_prefix("//")) {
            ("s3", Some(rest)) => return bucket(Provider::S3, rest),
            ("gs", Some(rest)) => return bucket(Provider::Google, rest),
            ("az", Some(rest)) => return bucket(Provider::Azure, rest),
            ("file", Some(rest)) => return file(url, rest),
            (_, Some(_)) => return Err(format!("the scheme {scheme:?} is unknown")),
            // Taking this typo for a directory would quietly keep the log on the local disk.
            ("s3" | "gs" | "az" | "file", None) => return Err(format!("\"{scheme}:\" must be followed by \"//\"")),
            (_, None) => {}
        }
    }
    Ok(Location::Directory(btrlog_io::expand_home(Path::new(url), home.map(AsRef::as_ref))?))
}

fn file(url: &str, rest: &str) -> Result<Location, String> {
    if rest.contains(['?', '#']) {
        return Err("a file URL must spell ? as %3F and # as %23".into());
    }
    let path = url::Url::parse(url).ok().filter(|_| rest.contains('/')).and_then(|url| url.to_file_path().ok());
    Ok(Location::Directory(path.ok_or("a file URL needs an absolute path")?))
}

fn bucket(provider: Provider, rest: &str) -> Result<Location, String> {
    let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    if name.is_empty() {
        return Err("it names no bucket".into());
    }
    if name.starts_with('.') || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)) {
        return Err("that is not a bucket's name (endpoints and credentials go in variables)".into());
    }
    if prefix.contains('?') {
        return Err("it has a query (credentials go in variables)".into());
    }
    let mut prefix = prefix.trim_end_matches('/').to_owned();
    if !prefix.is_empty() {
        key::check(&prefix).map_err(|cause| format!("in its prefix, {cause}"))?;
        prefix.push('/');
    }
    Ok(Location::Bucket(Bucket { provider, name: name.into(), prefix }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn directories_are_read_as_people_type_them() {
        for (url, path) in [
            ("data", "data"),
            ("./my data/", "./my data"),
            ("~", "/home/me"),
            ("~/wal", "/home/me/wal"),
            ("~wal", "~wal"),
            ("./ data /", "./ data "),
            ("12:30", "12:30"),
            ("./s3://x", "./s3:/x"),
            ("file:///var/my%20wal/", "/var/my wal"),
            ("file://localhost/var/my wal", "/var/my wal"),
        ] {
            assert_eq!(parse(url, Some("/home/me")), Ok(Location::Directory(path.into())), "{url}");
        }
    }

    #[test]
    fn bucket_urls_are_normalised() {
        for (url, normal) in [("S3://b/", "s3://b"), ("gs://b/x/y//", "gs://b/x/y"), ("az://b/é %", "az://b/é %")] {
            let Ok(Location::Bucket(bucket)) = parse(url, None) else { panic!("{url} was not accepted") };
            assert_eq!(bucket.url(), normal);
        }
    }

    #[test]
    fn mistakes_are_answered_with_the_accepted_forms() {
        let buckets = ["s3://", "s3:///x", "s3:/b", "s3://b/../x", "s3://me:hunter2@b", "ftp://me:hunter2@b"];
        let pasted = ["/wal\r", "wal ", " s3://b", "s3://b/wal ", "\"/wal\"", "'s3://b'"];
        let paths = ["", " ", "~/x", "file://", "file://data", "file://data/x", "file:///a#b"];
        for url in paths.iter().chain(&buckets).chain(&pasted) {
            let error = parse(url, None).unwrap_err();
            assert_eq!(error.kind, FailureKind::Invalid);
            assert!(error.message.contains("s3://bucket/prefix") && !error.message.contains("hunter2"), "{error}");
        }
    }
}
