//! The syntax of libpq's connection strings and password files.
//!
//! No message here quotes a value: any of them may be a misplaced password.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;

use crate::{Error, Result};

pub type Options = BTreeMap<String, String>;

pub fn parse(text: &str) -> Result<Options> {
    let text = text.trim();
    let uri = ["postgresql://", "postgres://"].into_iter().find_map(|scheme| text.strip_prefix(scheme));
    let options = uri.map_or_else(|| parse_pairs(text), parse_uri);
    options.filter(|options| options.iter().all(|(key, value)| is_sound(key, value))).ok_or_else(|| {
        Error::invalid(
            "the connection string is malformed: write \"host=db user=btrlog\", with quotes around a value that has \
             spaces, or postgresql://btrlog@db, with %XX for each ?, / or % in a password",
        )
    })
}

fn is_sound(key: &str, value: &str) -> bool {
    let is_word = (1..40).contains(&key.len()) && key.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
    // As after `host=$UNSET password=x`.
    let has_swallowed_password = key != "password" && value.starts_with("password=");
    is_word && !has_swallowed_password && !value.contains('\0')
}

/// Reads up to an unescaped character for which `ends` holds. Returns the text, and what follows that character.
fn unescape(text: &str, ends: impl Fn(char) -> bool) -> (String, Option<&str>) {
    let (mut value, mut characters) = (String::new(), text.chars());
    while let Some(character) = characters.next() {
        match character {
            '\\' => value.extend(characters.next()),
            _ if ends(character) => return (value, Some(characters.as_str())),
            _ => value.push(character),
        }
    }
    (value, None)
}

fn parse_pairs(mut text: &str) -> Option<Options> {
    let mut options = Options::new();
    while !text.is_empty() {
        let (key, rest) = text.split_once('=')?;
        let (value, rest) = match rest.trim_start().strip_prefix('\'') {
            Some(quoted) => Some(unescape(quoted, |it| it == '\'')).filter(|(_, rest)| rest.is_some())?,
            None => unescape(rest.trim_start(), char::is_whitespace),
        };
        options.insert(key.trim().into(), value);
        text = rest.unwrap_or_default().trim_start();
    }
    Some(options)
}

fn parse_uri(text: &str) -> Option<Options> {
    let decode = |text: &str| Some(percent_decode_str(text).decode_utf8().ok()?.into_owned());
    let (text, query) = text.split_once('?').unwrap_or((text, ""));
    let authority = text.split('/').next()?;
    let (login, addresses) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (mut hosts, mut ports) = (Vec::new(), Vec::new());
    for address in addresses.split(',') {
        let (host, port) = match address.strip_prefix('[') {
            Some(bracketed) => bracketed.split_once(']').map(|(host, rest)| (host, rest.trim_start_matches(':')))?,
            None => address.split_once(':').unwrap_or((address, "")),
        };
        hosts.push(host);
        ports.push(port);
    }
    let parts = [("user", user), ("password", password), ("host", &hosts.join(",")), ("port", &ports.join(","))];
    let pairs = query.split('&').filter(|pair| !pair.is_empty()).map(|pair| pair.split_once('='));
    let given = parts.into_iter().filter(|(_, value)| !value.trim_matches(',').is_empty()).map(Some).chain(pairs);
    given.map(|pair| decode(pair?.0).zip(decode(pair?.1))).collect()
}

/// The password of the first line that fits host, port, database and user.
pub fn find_password(file: &str, wanted: [&str; 4]) -> Option<String> {
    file.trim_start_matches('\u{feff}').lines().find_map(|mut line| {
        for wanted in wanted {
            let (field, rest) = unescape(line, |it| it == ':');
            line = rest.filter(|_| field == wanted || line.starts_with("*:"))?;
        }
        Some(unescape(line, |it| it == ':').0)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(text: &str) -> Vec<String> {
        parse(text).unwrap().iter().map(|(key, value)| format!("{key}={value}")).collect()
    }

    #[test]
    fn both_forms_say_the_same() {
        let expected = ["host=::1,/run/my pg", "password=it's @\\é", "port=5,", "sslmode=require", "user=me"];
        assert_eq!(
            pairs(" host = ::1,/run/my\\ pg\tport=5, user=me password='it\\'s @\\\\é'sslmode=require\r\n"),
            expected
        );
        assert_eq!(pairs("postgres://me:it's%20%40%5C%C3%A9@[::1]:5,%2Frun%2Fmy%20pg/db?sslmode=require"), expected);
        assert_eq!(pairs("postgresql:///db?host=/tmp"), ["host=/tmp"]);
        assert_eq!(pairs("password=''"), ["password="]);
        assert!(pairs("").is_empty());
    }

    #[test]
    fn a_mistake_is_refused_without_being_repeated() {
        for text in [
            "hunter2",
            "host= password=hunter2",
            "password='hunter2",
            "password=a hunter2 b=c",
            "postgres://?hunter2",
            "postgres://%00",
        ] {
            assert!(!parse(text).unwrap_err().message.contains("hunter2"), "{text}");
        }
    }

    #[test]
    fn a_password_file_has_wildcards_and_escapes() {
        let file = "\u{feff}db:1:*:me:first\r\n# db:2:*:me:no\n\nshort\n\\:\\:1:*:replication:*:a\\:b\\\\";
        assert_eq!(find_password(file, ["db", "1", "replication", "me"]).unwrap(), "first");
        assert_eq!(find_password(file, ["::1", "1", "replication", "me"]).unwrap(), "a:b\\");
        assert_eq!(find_password(file, ["db", "2", "replication", "me"]), None);
    }
}
