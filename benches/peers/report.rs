//! The table of medians and ratios, as Markdown.

use std::collections::BTreeMap;

use causeway_lab::bench::Summary;
use comfy_table::{Table, presets};

use crate::contenders::Contender;
use crate::loads::Load;

/// Samples are by load, figure and contender.
pub fn print(contenders: &[Contender], loads: &[&Load], samples: &BTreeMap<(usize, usize, usize), Vec<f64>>) {
    let peers: Vec<_> = ["ztunnel", "HAProxy", "Envoy"]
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
            .chain(peers.iter().map(|peer| format!("Times better than {peer}"))),
    );

    for &(row, figure, _) in samples.keys().filter(|(.., column)| *column == 0) {
        let (load, kind) = (loads[row], &loads[row].figures[figure]);
        let unmeshed = if kind.is_added { Summary::of(&samples[&(row, figure, 0)]).median } else { 0.0 };
        let summary = |column| {
            let taken_off = if column == 0 { 0.0 } else { unmeshed };
            Summary::of(&Vec::from_iter(
                samples[&(row, figure, column)].iter().map(|sample| sample - taken_off),
            ))
        };
        let summaries: Vec<_> = (0..contenders.len()).map(summary).collect();
        let best = |family: &str| {
            let medians = contenders
                .iter()
                .zip(&summaries)
                .filter(|(each, _)| each.family == family)
                .map(|(_, summary)| summary.median);
            medians.fold(f64::NAN, if kind.higher_is_better { f64::max } else { f64::min })
        };
        let cells = summaries.iter().map(|summary| {
            if summary.median != 0.0 || kind.is_added { summary.to_string() } else { String::new() }
        });
        let gain = |peer| (best("Causeway") / best(peer)).powi(if kind.higher_is_better { 1 } else { -1 });
        let ratios = peers.iter().map(|peer| match (best("Causeway") > 0.0, best(peer) > 0.0) {
            (true, true) => format!("{:.2}", gain(peer)),
            (false, true) => "adds none".into(),
            (_, false) => "noise".into(),
        });
        table.add_row([load.name.into(), kind.unit.into()].into_iter().chain(cells).chain(ratios));
    }
    println!("{table}\n");
}
