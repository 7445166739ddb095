//! `set`.

use btrlog::ErrorKind;

use super::describe::{describe_settings, settings_json};
use crate::failure::{Failure, Result};
use crate::log_options::Settings;
use crate::options::Global;

#[derive(Debug, clap::Args)]
pub struct Set {
    /// The log's name
    name: String,
    #[command(flatten)]
    settings: Settings,
}

impl Set {
    pub fn run(self, global: &Global) -> Result<()> {
        let name = &self.name;
        if self.settings == Settings::default() {
            let message = "there is nothing to set: name a setting, such as --mode bucket";
            return Err(Failure::new(ErrorKind::Invalid, message).about_log(name));
        }
        let log = global.log(name)?;
        log.configure(self.settings.log_options())?;
        let info = log.info()?;
        global.report(
            settings_json(name, &info),
            format!("{name} is in mode {}: {}", info.mode, describe_settings(&info)),
        )
    }
}
