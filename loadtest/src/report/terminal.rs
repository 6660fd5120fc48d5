//! Plain-text tables.

use super::{build_grid, format_comparison, format_heading};
use crate::results::Results;
use crate::scenario;

pub fn format_tables(results: &Results) -> String {
    let facts = results.conditions.iter();
    let facts: Vec<_> = facts
        .map(|(label, fact)| vec![label.clone(), fact.clone()])
        .collect();
    let mut text = format!("\n{}", format_columns(&facts));
    for scenario_result in &results.scenarios {
        text += &format!(
            "\n{}: {}\n{}",
            scenario_result.name,
            format_heading(scenario_result),
            format_columns(&build_grid(scenario_result))
        );
        if let Some(format_comparison) = format_comparison(scenario_result) {
            text += &format!("  Tambour against the best peer: {format_comparison}\n");
        }
    }
    text
}

pub fn list_scenarios() -> String {
    let mut text = String::new();
    for (group, scenarios) in scenario::list_groups() {
        let lines = scenarios
            .iter()
            .map(|each| vec![each.name.into(), each.title.into(), each.servers.join(",")]);
        text += &format!("{group}:\n{}", format_columns(&lines.collect::<Vec<_>>()));
    }
    text
}

fn format_columns(lines: &[Vec<String>]) -> String {
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
    let mut text = String::new();
    for line in lines {
        let pad = |(column, cell)| format!("  {cell:0$} ", width(column).unwrap_or(0));
        text += line
            .iter()
            .enumerate()
            .map(pad)
            .collect::<String>()
            .trim_end();
        text.push('\n');
    }
    text
}
