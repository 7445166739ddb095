//! Where a password comes from: an option, or else libpq's password file.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use super::conninfo::unescape;
use super::options::read_file;
use super::source::{DATABASE_DEFAULT, Host, Source};
use crate::{Error, Result};

pub struct Password {
    pub text: String,
    /// The file that it was found in.
    pub file: Option<PathBuf>,
}

/// The file is read at each login, so that a password can be changed under a running bridge.
pub fn find(source: &Source, host: &Host) -> Result<Option<Password>> {
    if let Some(text) = source.options.get("password") {
        return Ok(Some(Password { text: text.into(), file: None }));
    }
    // `pg_basebackup -R` names the usual file whether it exists or not.
    let Some(path) = source.options.file("passfile", ".pgpass").filter(|path| !matches!(path.try_exists(), Ok(false)))
    else {
        return Ok(None);
    };
    if path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o077 != 0) {
        return Err(Error::invalid(format!("others can read {}: run chmod 600 on it", path.display())));
    }
    let bytes = read_file(&path)?;
    let port = host.port.to_string();
    let file = String::from_utf8_lossy(&bytes);
    let names = [Some(&*host.name), host.is_local().then_some("localhost")];
    // A standby looks under "replication", and newer versions of `pg_basebackup` under the database that is named.
    let databases = [Some("replication"), source.options.get("dbname").or(Some(DATABASE_DEFAULT))];
    let text = databases.into_iter().flatten().find_map(|database| {
        names.into_iter().flatten().find_map(|name| look_up(&file, [name, &port, database, &source.user]))
    });
    Ok(text.filter(|text| !text.is_empty()).map(|text| Password { text, file: Some(path) }))
}

/// The password of the first line that fits host, port, database and user.
fn look_up(file: &str, wanted: [&str; 4]) -> Option<String> {
    file.lines().find_map(|mut line| {
        for wanted in wanted {
            let (field, rest) = unescape(line, |it| it == ':');
            line = rest.filter(|_| field == wanted || line.starts_with("*:"))?;
        }
        Some(unescape(line, |it| it == ':').0)
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::server::source::tests::source;

    #[test]
    fn a_password_file_has_wildcards_and_escapes() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let lines =
            "\u{feff}db:1:*:me:first\r\n# db:2:*:me:no\n\nshort\n\\:\\:1:*:replication:*:a\\:b\\\\\n*:3:app:*:c";
        fs::write(&file, lines).unwrap();
        let found = |text: &str| {
            let source = source(&format!("passfile='{}' user=me {text}", file.path().display())).unwrap();
            find(&source, &source.hosts[0]).unwrap().map(|password| password.text)
        };
        assert_eq!(found("host=db port=1").unwrap(), "first");
        assert_eq!(found("host=db port=1 password=given").unwrap(), "given");
        assert_eq!(found("host=::1 port=1").unwrap(), "a:b\\");
        assert_eq!(found("host=db port=3 dbname=app").unwrap(), "c");
        assert_eq!(found("host=db port=2"), None);
        assert_eq!(found(&format!("host=db port=1 passfile='{}-missing'", file.path().display())), None);
    }
}
