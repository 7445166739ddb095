//! Every option of libpq, and where its value comes from: the string, then the service, then a variable.
//!
//! No message here quotes a value: any of them may be a misplaced password.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use nix::unistd::{Uid, User};

use super::conninfo::Pairs;
use super::service;
use crate::{Error, Result};

/// The options of libpq 18 that are honoured or checked, each with the variable that stands in for it.
const READ: [(&str, Option<&str>); 38] = [
    ("service", Some("PGSERVICE")),
    ("host", Some("PGHOST")),
    ("hostaddr", Some("PGHOSTADDR")),
    ("port", Some("PGPORT")),
    ("user", Some("PGUSER")),
    ("password", Some("PGPASSWORD")),
    ("passfile", Some("PGPASSFILE")),
    ("dbname", Some("PGDATABASE")),
    ("options", Some("PGOPTIONS")),
    // `PGAPPNAME` is left out: it is set for every program of a shell, and so deserves no warning.
    ("application_name", None),
    ("target_session_attrs", Some("PGTARGETSESSIONATTRS")),
    ("min_protocol_version", Some("PGMINPROTOCOLVERSION")),
    ("connect_timeout", Some("PGCONNECT_TIMEOUT")),
    ("keepalives", None),
    ("keepalives_idle", None),
    ("keepalives_interval", None),
    ("keepalives_count", None),
    ("tcp_user_timeout", None),
    ("requirepeer", Some("PGREQUIREPEER")),
    ("require_auth", Some("PGREQUIREAUTH")),
    ("channel_binding", Some("PGCHANNELBINDING")),
    ("scram_client_key", None),
    ("scram_server_key", None),
    ("gssencmode", Some("PGGSSENCMODE")),
    ("sslmode", Some("PGSSLMODE")),
    ("sslnegotiation", Some("PGSSLNEGOTIATION")),
    ("sslrootcert", Some("PGSSLROOTCERT")),
    ("sslcrl", Some("PGSSLCRL")),
    ("sslcrldir", Some("PGSSLCRLDIR")),
    ("sslcert", Some("PGSSLCERT")),
    ("sslkey", Some("PGSSLKEY")),
    ("sslpassword", None),
    ("sslcertmode", Some("PGSSLCERTMODE")),
    ("sslsni", Some("PGSSLSNI")),
    ("ssl_min_protocol_version", Some("PGSSLMINPROTOCOLVERSION")),
    ("ssl_max_protocol_version", Some("PGSSLMAXPROTOCOLVERSION")),
    ("max_protocol_version", Some("PGMAXPROTOCOLVERSION")),
    ("load_balance_hosts", Some("PGLOADBALANCEHOSTS")),
];
/// The other options of libpq 18. None of them may be one that protects a connection.
const IGNORED: [&str; 12] = [
    "replication",
    "client_encoding",
    "fallback_application_name",
    "sslcompression",
    "sslkeylogfile",
    // These tune methods of authentication that are refused when a server asks for them.
    "krbsrvname",
    "gsslib",
    "gssdelegation",
    "oauth_issuer",
    "oauth_client_id",
    "oauth_client_secret",
    "oauth_scope",
];
const FILE_SIZE_MAX: usize = 4 << 20;

/// Looks up a variable of the environment.
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<OsString>;

#[derive(Clone)]
struct Value {
    text: String,
    /// Completes "set in ...".
    origin: String,
}

/// It has no `Debug`, since it holds passwords.
#[derive(Clone)]
pub struct Options {
    values: BTreeMap<String, Value>,
    home: Option<PathBuf>,
}

pub fn is_known(key: &str) -> bool {
    READ.iter().any(|known| known.0 == key) || IGNORED.contains(&key)
}

/// A file of passwords, certificates or keys, without the BOM that an editor may have added.
pub fn read_file(path: &Path) -> Result<Vec<u8>> {
    let bytes = btrlog_io::read_small(path, FILE_SIZE_MAX);
    let bytes = bytes.map_err(|error| Error::invalid(Error::file("read", path)(error)))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into())
}

impl Options {
    pub fn gather(given: Pairs, variables: Variables<'_>) -> Result<Options> {
        if let Some(key) = given.keys().find(|key| !is_known(key)) {
            // It may be the rest of a password that lacks its quotes.
            return Err(Error::invalid(match given.keys().any(|key| key.ends_with("password")) {
                true => {
                    "the connection string has an unknown option: check the spelling, and quote the password".into()
                }
                false => format!("the connection option {key} is unknown: check its spelling"),
            }));
        }
        let home = variables("HOME").filter(|home| !home.is_empty()).map(PathBuf::from);
        let home = home.or_else(|| Some(User::from_uid(Uid::effective()).ok()??.dir));
        let mut options = Options { values: BTreeMap::new(), home };
        options.fill(given, "the connection string");
        options.fill_from_variable("service", "PGSERVICE", variables)?;
        // An empty name is looked up too, as in libpq, so that `service=$UNSET` does not lead to the default server.
        if let Some(name) = options.values.get("service") {
            let (path, pairs) = service::find(&name.text, options.home.as_deref(), variables)?
                .map_err(|advice| options.invalid("service", advice))?;
            options.fill(pairs, path.display());
        }
        for (key, variable) in READ {
            variable.map_or(Ok(()), |variable| options.fill_from_variable(key, variable, variables))?;
        }
        if variables("PGREQUIRESSL").is_some_and(|value| value.as_encoded_bytes().starts_with(b"1")) {
            options.fill([("sslmode".into(), "require".into())], "PGREQUIRESSL");
        }
        Ok(options)
    }

    /// What is set already stays, even if it is empty.
    fn fill(&mut self, pairs: impl IntoIterator<Item = (String, String)>, origin: impl Display) {
        for (key, text) in pairs {
            self.values.entry(key).or_insert_with(|| Value { text, origin: origin.to_string() });
        }
    }

    fn fill_from_variable(&mut self, key: &str, variable: &str, variables: Variables<'_>) -> Result<()> {
        if let Some(value) = variables(variable).filter(|_| !self.values.contains_key(key)) {
            let text = value.into_string().map_err(|_| Error::invalid(format!("{variable} must be UTF-8 text")))?;
            self.fill([(key.into(), text)], variable);
        }
        Ok(())
    }

    /// An empty value asks for the default.
    pub fn get(&self, key: &str) -> Option<&str> {
        debug_assert!(READ.iter().any(|known| known.0 == key), "{key} is not in the table");
        self.values.get(key).map(|value| &*value.text).filter(|text| !text.is_empty())
    }

    /// An error that says where the option was set. `complaint` follows the option's name.
    pub fn invalid(&self, key: &str, complaint: impl Display) -> Error {
        Error::invalid(match self.values.get(key) {
            // A service file and a variable have no quoting.
            Some(value) if value.text.starts_with(['"', '\'']) => {
                format!("{key}, set in {}, {complaint}: remove the quotes around it", value.origin)
            }
            Some(value) => format!("{key}, set in {}, {complaint}", value.origin),
            None => format!("{key} {complaint}"),
        })
    }

    /// Here an empty value is an error, as in libpq: `sslmode=$UNSET` must not turn the checks off.
    pub fn choose<T: Copy>(&self, key: &str, default: T, choices: &[(&str, T)]) -> Result<T> {
        let Some(value) = self.values.get(key) else { return Ok(default) };
        let choice = choices.iter().find(|choice| choice.0.eq_ignore_ascii_case(&value.text));
        choice.map(|choice| choice.1).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|choice| choice.0).filter(|name| !name.is_empty()).collect();
            self.invalid(key, format!("must be one of {}", names.join(", ")))
        })
    }

    /// As in libpq, a negative number counts as zero.
    pub fn number(&self, key: &str, max: u32) -> Result<Option<u32>> {
        let Some(text) = self.get(key) else { return Ok(None) };
        let number = text.trim().parse::<i32>().ok().map(|number| number.max(0).unsigned_abs());
        let number = number.filter(|number| *number <= max);
        number.map(Some).ok_or_else(|| self.invalid(key, format!("must be a whole number up to {max}, with no unit")))
    }

    pub fn path(&self, key: &str) -> Option<PathBuf> {
        let path = self.get(key)?;
        Some(path.strip_prefix("~/").zip(self.home.as_ref()).map_or(path.into(), |(rest, home)| home.join(rest)))
    }

    /// The file that `key` names, or else `usual` in the home directory, if that exists.
    pub fn file(&self, key: &str, usual: &str) -> Option<PathBuf> {
        self.path(key).or_else(|| Some(self.home.as_ref()?.join(usual)).filter(|path| path.exists()))
    }
}

#[cfg(test)]
pub mod tests {
    use std::fs;
    use std::os::unix::ffi::OsStringExt;

    use super::*;
    use crate::server::conninfo;

    /// Unless `variables` has a `HOME`, there is none with files in it.
    pub fn gather(text: &str, variables: &[(&str, &str)]) -> Result<Options> {
        let variables = [variables, &[("HOME", "/dev/null")]].concat();
        Options::gather(conninfo::parse(text)?, &|name| variables.iter().find(|it| it.0 == name).map(|it| it.1.into()))
    }

    pub fn message<T>(outcome: Result<T>) -> String {
        outcome.err().expect("it is refused").message
    }

    #[test]
    fn the_string_wins_over_the_service_and_that_over_variables() {
        let home = tempfile::tempdir().unwrap();
        fs::write(home.path().join(".pg_service.conf"), "[db]\nhost=service\nport=2\nsslmode=on\n").unwrap();
        let home = home.path().to_str().unwrap();
        let variables = [("HOME", home), ("PGSERVICE", "db"), ("PGPORT", "3"), ("PGUSER", "me"), ("PGSSLCRL", "x")];
        let options = gather("host=string sslcrl=''", &variables).unwrap();
        let values = ["host", "port", "user", "sslcrl"].map(|key| options.get(key));
        assert_eq!(values, [Some("string"), Some("2"), Some("me"), None]);
        let expected = format!("sslmode, set in {home}/.pg_service.conf, must be one of require");
        assert_eq!(message(options.choose("sslmode", (), &[("require", ())])), expected);
    }

    #[test]
    fn the_old_variable_for_tls_counts_last() {
        let mode = |variables| gather("", variables).unwrap().get("sslmode").map(String::from);
        assert_eq!(mode(&[("PGREQUIRESSL", "1")]).unwrap(), "require");
        assert_eq!(mode(&[("PGREQUIRESSL", "1"), ("PGSSLMODE", "verify-ca")]).unwrap(), "verify-ca");
        assert_eq!(mode(&[("PGREQUIRESSL", "0")]), None);
    }

    #[test]
    fn a_variable_that_is_not_text_is_not_passed_over() {
        let variables = |name: &str| (name == "PGSSLCRL").then(|| OsString::from_vec(vec![0xe9]));
        assert_eq!(message(Options::gather(Pairs::new(), &variables)), "PGSSLCRL must be UTF-8 text");
    }

    #[test]
    fn without_a_variable_the_home_is_that_of_the_account() {
        let getent = std::process::Command::new("getent").args(["passwd", &Uid::effective().to_string()]).output();
        let entry = String::from_utf8(getent.unwrap().stdout).unwrap();
        let options = Options::gather(Pairs::new(), &|_| None).unwrap();
        assert_eq!(options.home, entry.split(':').nth(5).map(PathBuf::from));
    }

    #[test]
    fn an_unknown_option_is_named_unless_it_may_be_part_of_a_password() {
        assert!(message(gather("sslmod=require", &[])).contains("sslmod is unknown"));
        assert!(!message(gather("password=correct horse=battery", &[])).contains("horse"));
    }
}
