//! `causeway demo`.

mod kept;
mod story;

use std::ffi::OsString;
use std::process::ExitCode;

use causeway_lab::sandbox;
use clap::{Args, Subcommand};

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Demo {
    /// Leave the regions running afterwards, to try your own commands in their pods
    #[arg(long)]
    keep: bool,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// Run a command in a pod or node of a kept demo
    #[command(after_help = "Example:\n  causeway demo exec uksouth/web -- curl -s http://10.96.0.10")]
    Exec {
        /// CLUSTER/POD or CLUSTER/NODE
        place: String,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
    /// Remove a kept demo
    Down,
}

impl Demo {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self.action {
            Some(Action::Exec { place, command }) => kept::exec(&place, &command),
            Some(Action::Down) => kept::down().map(|()| ExitCode::SUCCESS),
            None if sandbox::is_inside() => {
                sandbox::settle_in()?;
                let mut story =
                    story::Story::tell().inspect_err(|_| eprint!("{}", causeway_lab::recent_logs()))?;
                if self.keep {
                    story.invite()?;
                    kept::stay()?;
                }
                Ok(ExitCode::SUCCESS)
            }
            None => {
                causeway_lab::require(&[("curl", "curl"), ("busybox", "busybox")])?;
                let code = if self.keep { kept::start()? } else { sandbox::rerun()? };
                Ok(ExitCode::from(code as u8))
            }
        }
    }
}
