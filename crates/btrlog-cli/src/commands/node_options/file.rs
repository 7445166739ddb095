//! A node's config file: TOML, with a key for each option.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::path::Path;

use btrlog::ErrorKind;
use toml::de::DeTable;
use toml::{Spanned, Value};

use super::{CONFIG, Kind, NodeOption};
use crate::failure::{Failure, Result};
use crate::paths;

/// Clap suggests a flag from the same similarity on.
const SIMILARITY_MIN: f64 = 0.7;

pub(super) struct Entry {
    pub flag: Option<OsString>,
    /// This names the file and the line, for messages.
    pub origin: String,
}

/// Returns the entries by option. Every key is checked, even one that a flag or a variable will override.
pub(super) fn read(path: &Path, options: &[NodeOption]) -> Result<HashMap<String, Entry>> {
    let invalid = |place: &str, cause: String| Failure::new(ErrorKind::Invalid, cause).about(place);
    let file = format!("config file {}", path.display());
    let text = btrlog_io::read_text(path)
        .map_err(|error| invalid(&file, format!("{error} (it is named by --config or BTRLOG_CONFIG)")))?;
    let place =
        |offset: usize| format!("{file}, line {}", 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count());
    // The keys are not the fields of a struct, so that a new flag needs no second declaration here.
    let table: BTreeMap<Spanned<String>, Value> = toml::from_str(&text).map_err(|error| {
        let cause = format!("{}; write each key once, with text in quotes: journal-size = \"1GiB\"", error.message());
        invalid(&error.span().map_or(file.clone(), |span| place(span.start)), cause)
    })?;
    let mut pairs: Vec<_> = table.iter().collect();
    pairs.sort_by_key(|(key, _)| key.span().start);

    let mut entries = HashMap::new();
    for (key, value) in pairs {
        let origin = place(key.span().start);
        let key = key.get_ref();
        let option = find(options, key, value).map_err(|cause| invalid(&origin, cause))?;
        let flag = as_typed(option, value, path).and_then(|text| option.flag(&text));
        let flag = flag.map_err(|cause| invalid(&origin, format!("`{key}`: {cause}")))?;
        if entries.insert(option.name.clone(), Entry { flag, origin: origin.clone() }).is_some() {
            return Err(invalid(&origin, format!("`{key}` is set twice, in two spellings; remove one")));
        }
    }
    Ok(entries)
}

/// Picks one text out of a file that may have mistakes, since it says how those are to be reported.
pub(super) fn peek(path: &Path, name: &str) -> Option<String> {
    // A pipe cannot be read twice.
    let text = path.is_file().then(|| btrlog_io::read_text(path))?.ok()?;
    let (table, _) = DeTable::parse_recoverable(&text);
    let (_, value) = table.get_ref().iter().find(|(key, _)| key.get_ref().replace('_', "-") == name)?;
    value.get_ref().as_str().map(str::to_owned)
}

fn find<'a>(options: &'a [NodeOption], key: &str, value: &Value) -> Result<&'a NodeOption, String> {
    let name = key.replace('_', "-");
    if name == CONFIG {
        return Err("`config` cannot be set here, since one file cannot include another; remove it".into());
    }
    let mut keys = options.iter().filter(|option| option.name != CONFIG);
    if let Some(option) = keys.clone().find(|option| option.name == name) {
        return Ok(option);
    }
    if value.is_table() {
        return Err(format!("unknown key `{key}`: the file has no tables, so put every key at its top"));
    }
    let name = name.to_lowercase();
    let name = name.trim_start_matches("btrlog").trim_start_matches('-');
    let likeness = |option: &&NodeOption| strsim::jaro(name, &option.name);
    let closest = keys.clone().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let part = keys.find(|option| name.split('-').any(|word| word == option.name));
    Err(match closest.filter(|option| likeness(option) > SIMILARITY_MIN).or(part) {
        Some(option) => format!("unknown key `{key}`; did you mean `{}`?", option.name),
        None => format!("unknown key `{key}`; the keys are the options in `btrlog node --help`"),
    })
}

/// The value as it would be typed after its flag.
fn as_typed(option: &NodeOption, value: &Value, file: &Path) -> Result<OsString, String> {
    match (option.kind, value) {
        (Kind::Switch, Value::Boolean(is_on)) => Ok(is_on.to_string().into()),
        (Kind::Path, Value::String(path)) => beside(file, path),
        (Kind::Text, Value::String(store)) if option.name == "store" && !is_url(store) => beside(file, store),
        (Kind::Text | Kind::Parsed, Value::String(text)) => Ok(text.into()),
        (Kind::Parsed, Value::Integer(number)) => Ok(number.to_string().into()),
        (Kind::Parsed, Value::Float(number)) => Ok(number.to_string().into()),
        (kind, value) => {
            let expected = match kind {
                Kind::Switch => "true or false, without quotes",
                Kind::Path | Kind::Text => "text in quotes",
                Kind::Parsed => "a number, or text in quotes",
            };
            Err(format!("its type is {}; expected {expected}", value.type_str()))
        }
    }
}

/// A mistyped URL counts too, so that the store can say what is wrong with it.
fn is_url(store: &str) -> bool {
    store.split_once(':').is_some_and(|(scheme, _)| !scheme.contains('/'))
}

fn beside(file: &Path, path: &str) -> Result<OsString, String> {
    if path.trim().is_empty() {
        return Err("it is empty; give a path, or remove the line".into());
    }
    Ok(file.with_file_name("").join(paths::expand(path)?).into())
}
