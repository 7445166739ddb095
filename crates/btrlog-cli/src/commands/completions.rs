//! `completions`.

use clap::CommandFactory;
use clap_complete::Shell;

use crate::failure::Result;
use crate::output;

const AFTER_HELP: &str = "\
To install them:
  btrlog completions bash > ~/.local/share/bash-completion/completions/btrlog
  btrlog completions zsh > ~/.zfunc/_btrlog       # with ~/.zfunc in $fpath
  btrlog completions fish > ~/.config/fish/completions/btrlog.fish";

#[derive(Debug, clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Completions {
    #[arg(value_enum, ignore_case = true)]
    shell: Shell,
}

impl Completions {
    pub fn run(self, global: &crate::options::Global) -> Result<()> {
        // It goes into memory first, because the generator panics on a closed stdout.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut super::Arguments::command(), "btrlog", &mut script);
        if global.json {
            let shell = self.shell.to_string();
            let script = String::from_utf8_lossy(&script);
            return output::line(serde_json::json!({ "shell": shell, "script": script }));
        }
        output::write(&script).map(drop)
    }
}
