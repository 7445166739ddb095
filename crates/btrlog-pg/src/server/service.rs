//! libpq's service files, which give a name to a set of options.

use std::path::{Path, PathBuf};

use super::conninfo::Pairs;
use super::options::{Variables, is_known};
use crate::{Error, Result};

/// libpq has one such directory compiled in. These are the ones of Debian's and of PostgreSQL's own RPM packages.
const SYSTEM_DIRECTORIES: [&str; 2] = ["/etc/postgresql-common", "/etc/sysconfig/pgsql"];

/// The first file that has the service, and its options there. The inner error says where it was looked for.
pub fn find(name: &str, home: Option<&Path>, variables: Variables<'_>) -> Result<Result<(PathBuf, Pairs), String>> {
    let named = variables("PGSERVICEFILE").map(PathBuf::from);
    let own = named.clone().or_else(|| Some(home?.join(".pg_service.conf")));
    let directories =
        variables("PGSYSCONFDIR").map_or(SYSTEM_DIRECTORIES.map(PathBuf::from).into(), |it| vec![it.into()]);
    let system = directories.into_iter().map(|directory| directory.join("pg_service.conf"));
    let paths: Vec<_> = own.into_iter().chain(system).collect();
    // A file that is named must exist, or another file's service of that name would be taken.
    for path in paths.iter().filter(|path| named.as_ref() == Some(path) || path.exists()) {
        let text = btrlog_io::read_text(path).map_err(Error::invalid);
        let pairs = text.and_then(|text| parse(&text, name));
        if let Some(pairs) = pairs.map_err(|error| error.about(format!("the service file {}", path.display())))? {
            return Ok(Ok((path.clone(), pairs)));
        }
    }
    let paths: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
    Ok(Err(format!("is in none of {}: check its name, or set PGSERVICEFILE", paths.join(", "))))
}

/// As in libpq, only the first section of that name counts, and in it the first value of each option.
fn parse(text: &str, name: &str) -> Result<Option<Pairs>> {
    let text = text.replace("\r\n", "\n");
    let header = format!("[{name}]");
    let lines = (1..).zip(text.split(['\n', '\r']).map(str::trim_ascii));
    let is_blank = |line: &str| line.is_empty() || line.starts_with('#');
    let mut lines = lines.filter(|(_, line)| !is_blank(line)).skip_while(|(_, line)| !line.starts_with(&header));
    let Some((number, first)) = lines.next() else { return Ok(None) };
    if !is_blank(first[header.len()..].trim_ascii()) {
        return Err(Error::invalid(format!("line {number} goes on after the name: give each option its own line")));
    }
    let mut pairs = Pairs::new();
    for (number, line) in lines.take_while(|(_, line)| !line.starts_with('[')) {
        // The line is not quoted, since it may hold a password.
        let complaint = match line.split_once('=') {
            _ if line.starts_with("ldap") => "asks for an LDAP lookup, which btrlog lacks: write the options out",
            Some(("service", _)) => "names another service: write that one's options out",
            Some((key, value)) if is_known(key) => {
                pairs.entry(key.into()).or_insert_with(|| value.into());
                continue;
            }
            Some((key, _)) if is_known(key.trim()) => "has a space before its =: write option=value",
            Some(_) => "has an unknown option: check its spelling",
            None => "is malformed: write option=value, or begin a comment with #",
        };
        return Err(Error::invalid(format!("line {number} {complaint}")));
    }
    Ok(Some(pairs))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use crate::server::options::tests::{gather, message};

    use super::*;

    #[test]
    fn a_file_reads_the_same_however_it_is_saved() {
        let clean = "# Ours\n[db2]\nbad line\n[db] # the primary\nhost=a\n\nhost=b\npassword=x=#y z\n[db]\nport=1\n";
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("services");
        let saved = ["\n", "\r\n", "\r", " \t\n  "].map(|end| clean.replace('\n', end));
        for text in saved.into_iter().chain(["\u{feff}[db]\nhost=a\npassword=x=#y z".into()]) {
            fs::write(&path, &text).unwrap();
            let options = gather("service=db", &[("PGSERVICEFILE", path.to_str().unwrap())]).unwrap();
            let values = ["host", "password", "port"].map(|key| options.get(key));
            assert_eq!(values, [Some("a"), Some("x=#y z"), None], "{text:?}");
        }
    }

    #[test]
    fn a_bad_line_is_refused_without_being_repeated() {
        for (text, expected) in [
            ("[db] password=hunter2", "line 1 goes on"),
            ("[db]\r\n\r\nhunter2", "line 3 is malformed"),
            ("[db]\npassword = hunter2", "has a space"),
            ("[db]\nhunter2=x", "unknown option"),
            ("[db]\nservice=hunter2", "another service"),
            ("[db]\nldap://localhost/dc=hunter2", "LDAP"),
        ] {
            let message = message(parse(text, "db"));
            assert!(message.contains(expected) && !message.contains("hunter2"), "{message}");
        }
    }

    #[test]
    fn the_users_file_comes_before_the_systems_and_they_do_not_mix() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join(".pg_service.conf"), "[a]\nhost=own\n").unwrap();
        fs::write(directory.path().join("pg_service.conf"), "[a]\nhost=system\nport=1\n[b]\nhost=system\n").unwrap();
        let directory = directory.path().to_str().unwrap();
        let missing = format!("{directory}/missing");
        let variables = [("HOME", directory), ("PGSYSCONFDIR", directory), ("PGSERVICEFILE", &missing)];
        let own = gather("service=a", &variables[..2]).unwrap();
        assert_eq!((own.get("host"), own.get("port")), (Some("own"), None));
        assert_eq!(gather("service=b", &variables[..2]).unwrap().get("host"), Some("system"));
        for text in ["service=c", "service=''"] {
            assert!(message(gather(text, &variables[..2])).contains("is in none of"), "{text}");
        }
        assert!(message(gather("service=b", &variables)).contains("missing: it cannot be read"));
    }
}
