//! The syntax of libpq's connection strings.
//!
//! No message here quotes a value: any of them may be a misplaced password.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;

use crate::{Error, Result};

pub type Pairs = BTreeMap<String, String>;

pub fn parse(text: &str) -> Result<Pairs> {
    let text = text.trim();
    let uri = ["postgresql://", "postgres://"].into_iter().find_map(|scheme| text.strip_prefix(scheme));
    let pairs = uri.map_or_else(|| parse_pairs(text), parse_uri);
    let pairs = pairs.filter(|pairs| pairs.iter().all(|(key, value)| is_sound(key, value)));
    let pairs = pairs.ok_or_else(|| {
        let advice = match text.contains("''") {
            true => "if it is from a file of settings, drop the outer quotes and write each '' as '",
            false => {
                "write \"host=db user=btrlog\", with quotes around a value that has spaces, or \
                 postgresql://btrlog@db, with %XX for each ?, / or % in a password"
            }
        };
        Error::invalid(format!("the connection string is malformed: {advice}"))
    })?;
    // The last value of an option counts, however it is spelled.
    Ok(pairs.into_iter().map(|pair| modernize(pair, uri.is_some())).collect())
}

/// A value as it is written after `key=`.
pub fn quote_option(value: &str) -> String {
    match !value.is_empty() && value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte)) {
        true => value.into(),
        false => format!("'{}'", value.replace('\\', r"\\").replace('\'', r"\'")),
    }
}

/// Turns the other spellings of `sslmode` into that.
fn modernize((key, value): (String, String), is_uri: bool) -> (String, String) {
    let mode = match &*key {
        "requiressl" if value.starts_with('1') => "require",
        "requiressl" if value == "0" => "prefer",
        // `requiressl=yes` must not pass for "no", so it gets the error of a wrong mode.
        "requiressl" => "",
        "ssl" if is_uri && value == "true" => "require",
        _ => return (key, value),
    };
    ("sslmode".into(), mode.into())
}

fn is_sound(key: &str, value: &str) -> bool {
    let is_word = (1..40).contains(&key.len()) && key.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
    // In `host=$UNSET password=x`, the password becomes the host's value, which messages would show.
    let has_swallowed_password = key != "password" && value.starts_with("password=");
    is_word && !has_swallowed_password && !value.contains('\0')
}

/// Reads up to an unescaped character for which `ends` holds. Returns the text, and what follows that character.
pub fn unescape(text: &str, ends: impl Fn(char) -> bool) -> (String, Option<&str>) {
    let mut value = String::new();
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => value.extend(characters.next()),
            _ if ends(character) => return (value, Some(characters.as_str())),
            _ => value.push(character),
        }
    }
    (value, None)
}

fn parse_pairs(mut text: &str) -> Option<Vec<(String, String)>> {
    let mut pairs = Vec::new();
    while !text.is_empty() {
        let (key, rest) = text.split_once('=')?;
        let (value, rest) = match rest.trim_start().strip_prefix('\'') {
            Some(quoted) => Some(unescape(quoted, |it| it == '\'')).filter(|(_, rest)| rest.is_some())?,
            None => unescape(rest.trim_start(), char::is_whitespace),
        };
        pairs.push((key.trim().into(), value));
        text = rest.unwrap_or_default().trim_start();
    }
    Some(pairs)
}

fn parse_uri(text: &str) -> Option<Vec<(String, String)>> {
    let decode = |text: &str| Some(percent_decode_str(text).decode_utf8().ok()?.into_owned());
    let (text, query) = text.split_once('?').unwrap_or((text, ""));
    let authority = text.split('/').next()?;
    let (login, addresses) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let mut hosts = Vec::new();
    let mut ports = Vec::new();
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
    fn sslmode_has_other_spellings() {
        assert_eq!(pairs("sslmode=disable requiressl=1"), ["sslmode=require"]);
        assert_eq!(pairs("requiressl=1 sslmode=verify-ca"), ["sslmode=verify-ca"]);
        assert_eq!(pairs("requiressl=0"), ["sslmode=prefer"]);
        assert_eq!(pairs("postgresql://?ssl=true"), ["sslmode=require"]);
    }

    #[test]
    fn doubled_quotes_are_explained() {
        let error = parse("user=me passfile=''/home/me/.pgpass'' port=1").unwrap_err();
        assert!(error.message.contains("write each '' as '"));
    }
}
