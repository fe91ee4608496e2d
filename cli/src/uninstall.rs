//! `causeway uninstall`.

use causeway_model::Namespace;
use clap::Args;

#[derive(Args)]
#[command(after_help = "Example:\n  causeway uninstall --context uksouth")]
pub struct Uninstall {
    /// The kubeconfig context [default: the current one]
    #[arg(long)]
    context: Option<String>,
    /// Where Causeway is installed
    #[arg(short, long, default_value = "causeway-system")]
    namespace: Namespace,
    /// How long the nodes may take
    #[arg(long, default_value = "4m")]
    timeout: humantime::Duration,
    /// Go on without the nodes that have not been cleaned by then
    #[arg(long)]
    force: bool,
    /// Leave the chart's own objects for Helm to delete
    #[arg(long, hide = true)]
    from_helm: bool,
}

impl Uninstall {
    pub fn run(self) -> anyhow::Result<()> {
        let Self { context, namespace, timeout, force, from_helm } = self;
        let options = causeway_control::Uninstall { context, namespace, timeout: *timeout, force, from_helm };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(causeway_control::uninstall(options, |step| eprintln!("{step}.")))
    }
}
