//! The table of medians and ratios, as Markdown.

use std::collections::BTreeMap;

use comfy_table::{Table, presets};

use crate::contenders::Contender;
use crate::loads::LOADS;

/// Samples are by load, figure and contender.
pub fn print(contenders: &[Contender], samples: &BTreeMap<(usize, usize, usize), Vec<f64>>) {
    let peers: Vec<_> = ["ztunnel", "HAProxy"]
        .into_iter()
        .filter(|family| contenders.iter().any(|each| each.family == *family))
        .collect();
    let names = contenders.iter().map(|contender| contender.name.clone());
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN);
    table.set_header(
        ["Load".into(), "Figure".into()]
            .into_iter()
            .chain(names)
            .chain(peers.iter().map(|peer| format!("Causeway / {peer}"))),
    );

    for &(row, figure, _) in samples.keys().filter(|(.., column)| *column == 0) {
        let (load, kind) = (&LOADS[row], &LOADS[row].figures[figure]);
        let summaries: Vec<_> =
            (0..contenders.len()).map(|column| summarise(&samples[&(row, figure, column)])).collect();
        let best = |family: &str| {
            let medians = contenders
                .iter()
                .zip(&summaries)
                .filter(|(each, _)| each.family == family)
                .map(|(_, (median, _))| *median);
            medians.fold(f64::NAN, if kind.higher_is_better { f64::max } else { f64::min })
        };
        let cells = summaries.iter().map(|&(median, spread)| match median {
            ..=0.0 => String::new(),
            ..100.0 => format!("{median:.1} ±{spread:.0}%"),
            _ => format!("{median:.0} ±{spread:.0}%"),
        });
        let ratios = peers.iter().map(|peer| format!("{:.2}x", best("Causeway") / best(peer)));
        table.add_row([load.name.into(), kind.unit.into()].into_iter().chain(cells).chain(ratios));
    }
    println!("{table}");
    println!("CPU is that of both proxies. Each ratio is against the peer's better setting for that row.");
}

/// The median, and half the range as a percentage of it.
fn summarise(samples: &[f64]) -> (f64, f64) {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let median = (sorted[sorted.len() / 2] + sorted[(sorted.len() - 1) / 2]) / 2.0;
    (median, (sorted[sorted.len() - 1] - sorted[0]) * 50.0 / median)
}
