//! How long an operator waits for a command.

use std::process::Command;
use std::time::Instant;

use causeway_lab::bench::Summary;
use causeway_lab::{Cluster, DIR, output};

use crate::Effort;

pub fn time(home: &Cluster, effort: Effort) -> anyhow::Result<()> {
    let cluster = format!("--cluster-dir {}/ca", home.name);
    // ROUND keeps one run from meeting the files of the last.
    let lines = [
        ("status", cluster.as_str()),
        ("check", &cluster),
        ("explain", &format!("-n shop --from web --to cart2:80 {cluster}")),
        ("ca init", "--trust-domain corp.example --dir pki-ROUND"),
    ];
    println!("\n| Command | ms |\n|---|---|");
    for (name, options) in lines {
        let run = |round: usize| {
            let (line, started) =
                (format!("{name} {options}").replace("ROUND", &round.to_string()), Instant::now());
            output(Command::new(&home.controller.binary).current_dir(DIR).args(line.split(' ')))?;
            anyhow::Ok(started.elapsed().as_secs_f64() * 1e3)
        };
        let times = (0..effort.rounds).map(run).collect::<anyhow::Result<Vec<_>>>()?;
        println!("| `{name}` | {} |", Summary::of(&times));
    }
    Ok(())
}
