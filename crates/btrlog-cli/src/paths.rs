//! Paths in arguments and variables.

use std::any::TypeId;
use std::path::{Path, PathBuf};

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{Arg, Command};

pub fn expand(path: impl AsRef<Path>) -> Result<PathBuf, &'static str> {
    btrlog_io::expand_home(path.as_ref(), std::env::var_os("HOME").as_deref())
}

/// Makes every path of `command` and its subcommands understand `~`.
pub fn expanding(command: Command) -> Command {
    let adapt = |arg: Arg| match arg.get_value_parser().type_id() == TypeId::of::<PathBuf>() {
        true => arg.value_parser(PathBufValueParser::new().try_map(expand)),
        false => arg,
    };
    command.mut_args(adapt).mut_subcommands(expanding)
}
