//! The options of `node` that come from variables or a file. Both are derived from its flags, and become flags, so that
//! clap reads every value in one way.

mod file;

use std::any::TypeId;
use std::error::Error as _;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use btrlog::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, CommandFactory};

use super::Arguments;
use crate::failure::{Failure, Result};

const NODE: &str = "node";
const CONFIG: &str = "config";
/// A global option that means nothing to a node.
const CLIENT_KEY: &str = "key";
const LOG_FORMAT: &str = "log-format";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// A flag without a value.
    Switch,
    Path,
    Text,
    /// Has a parser of its own, which may take a number.
    Parsed,
}

struct NodeOption {
    arg: Arg,
    name: String,
    variable: OsString,
    kind: Kind,
}

impl NodeOption {
    fn new(arg: &Arg) -> Option<NodeOption> {
        let name = arg.get_long().filter(|&name| !arg.is_hide_set() && name != CLIENT_KEY)?.to_owned();
        let kind = match (arg.get_action(), arg.get_value_parser().type_id()) {
            (ArgAction::Help | ArgAction::Version, _) => return None,
            (ArgAction::SetTrue, _) => Kind::Switch,
            (_, parsed) if parsed == TypeId::of::<PathBuf>() => Kind::Path,
            (_, parsed) if parsed == TypeId::of::<String>() => Kind::Text,
            _ => Kind::Parsed,
        };
        let variable = arg.get_env().map_or_else(|| variable_name(&name), OsStr::to_owned);
        Some(NodeOption { arg: arg.clone(), name, variable, kind })
    }

    /// The flag that gives it this value, if any is needed; or why the value is wrong.
    fn flag(&self, value: &OsStr) -> Result<Option<OsString>, String> {
        let mut flag = OsString::from(format!("--{}", self.name));
        if self.kind == Kind::Switch {
            return match value.to_string_lossy().trim().to_lowercase().as_str() {
                "true" | "1" | "yes" | "on" => Ok(Some(flag)),
                "false" | "0" | "no" | "off" => Ok(None),
                _ => Err("expected true or false".into()),
            };
        }
        flag.extend([OsStr::new("="), value]);
        let alone = Arg::new("value").long("value").value_parser(self.arg.get_value_parser().clone());
        let alone = Command::new(NODE).arg(alone.ignore_case(self.arg.is_ignore_case_set()));
        let Err(error) = alone.try_get_matches_from([NODE.into(), OsString::from_iter(["--value=".as_ref(), value])])
        else {
            return Ok(Some(flag));
        };
        let choices: Vec<_> = self.arg.get_possible_values().iter().map(|it| it.get_name().to_owned()).collect();
        Err(match error.source() {
            Some(cause) => format!("{value:?} is invalid: {cause}"),
            None if choices.is_empty() => error.kind().to_string(),
            None => format!("{value:?} is invalid: choose one of {}", choices.join(", ")),
        })
    }
}

fn variable_name(option: &str) -> OsString {
    format!("BTRLOG_{}", option.to_uppercase().replace('-', "_")).into()
}

/// An empty variable counts as unset.
fn variable(name: impl AsRef<OsStr>) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

/// Lists the options of `node`, with the global ones.
fn options() -> Vec<NodeOption> {
    let mut command = Arguments::command();
    command.build();
    let node = command.find_subcommand(NODE).expect("it is a command");
    node.get_arguments().filter_map(NodeOption::new).collect()
}

/// Lists those that a node reads. Others with `BTRLOG_` are no mistake: Kubernetes sets some for each Service.
pub fn variables() -> Vec<OsString> {
    options().into_iter().map(|option| option.variable).collect()
}

/// The parser for what [`complete`] returns. It leaves variables alone.
pub fn command() -> Command {
    let without_variable = |arg: Arg| arg.env(None);
    Arguments::command().mut_args(without_variable).mut_subcommand(NODE, |node| node.mut_args(without_variable))
}

/// Each option that was not a flag, and where it was set.
#[derive(Debug, Default)]
pub struct Origins(Vec<(String, String)>);

impl Origins {
    /// A node's errors name flags, which the operator may never have typed.
    pub fn explain(&self, mut failure: Failure) -> Failure {
        let words: Vec<_> = failure.message.split(|c: char| !c.is_alphanumeric() && c != '-').collect();
        let named = self.0.iter().filter(|(name, _)| words.contains(&&*format!("--{name}")));
        let notes: String = named.map(|(name, origin)| format!(" (--{name} is set by {origin})")).collect();
        failure.message += &notes;
        failure
    }
}

/// If `words` run a node, adds the flags that its variables and its file stand for.
pub fn complete(words: &mut Vec<OsString>) -> Result<Option<Origins>> {
    let lenient = command().mut_subcommand(NODE, |node| node.mut_args(|arg| arg.required(false)));
    // The real parser will report a mistake.
    let Ok(matches) = lenient.try_get_matches_from(&*words) else { return Ok(None) };
    let Some(flags) = matches.subcommand_matches(NODE) else { return Ok(None) };
    words.pop_if(|last| last == "--");

    let options = options();
    let mut origins = Origins::default();
    let path = flags.get_one::<PathBuf>(CONFIG).cloned().or(variable(variable_name(CONFIG)).map(PathBuf::from));
    let path = path.map(crate::paths::expand).transpose();
    let path = path.map_err(|cause| Failure::new(ErrorKind::Invalid, cause).about("the config file"))?;
    let mut in_file = path.map(|path| file::read(&path, &options)).transpose()?.unwrap_or_default();
    for option in options.iter().filter(|option| !is_given(flags, option)) {
        let (flag, origin) = if let Some(value) = variable(&option.variable) {
            let name = option.variable.display().to_string();
            let invalid = |cause| Failure::new(ErrorKind::Invalid, cause).about(format!("variable {name}"));
            (option.flag(&value).map_err(invalid)?, name)
        } else if let Some(entry) = in_file.remove(&option.name) {
            (entry.flag, entry.origin)
        } else {
            continue;
        };
        words.extend(flag);
        origins.0.push((option.name.clone(), origin));
    }
    Ok(Some(origins))
}

fn is_given(flags: &ArgMatches, option: &NodeOption) -> bool {
    flags.value_source(option.arg.get_id().as_str()) == Some(ValueSource::CommandLine)
}

/// Whether `words`, which are wrong in some way, run a node whose log is JSON.
pub fn asks_for_json(words: &[OsString]) -> bool {
    let setting = |name: &str| {
        let flag = format!("--{name}");
        let apart = words.windows(2).find(|pair| pair[0] == *flag).map(|pair| pair[1].clone());
        let joined = words.iter().find_map(|word| word.to_str()?.strip_prefix(&flag)?.strip_prefix('='));
        apart.or(joined.map(OsString::from)).or(variable(variable_name(name)))
    };
    let in_file = || file::peek(Path::new(&setting(CONFIG)?), LOG_FORMAT).map(OsString::from);
    let matches = command().ignore_errors(true).try_get_matches_from(words);
    matches.is_ok_and(|matches| matches.subcommand_name() == Some(NODE))
        && setting(LOG_FORMAT).or_else(in_file).is_some_and(|format| format.eq_ignore_ascii_case("json"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_variable_is_one_that_kubernetes_sets_for_a_service() {
        for name in variables().iter().map(|name| name.to_str().unwrap()) {
            assert!(!name.ends_with("_PORT") && !name.contains("_PORT_") && !name.contains("_SERVICE_"), "{name}");
        }
    }

    #[test]
    fn the_manual_has_every_option_with_its_variable() {
        let manual =
            std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/operating/nodes.md")).unwrap();
        for NodeOption { name, variable, .. } in options() {
            let (flag, variable) = (format!("| `--{name}"), format!("`{}`", variable.display()));
            let is_listed = manual.lines().any(|line| line.starts_with(&flag) && line.contains(&variable));
            assert!(is_listed, "docs/operating/nodes.md has no row for --{name} and {variable}");
        }
    }
}
