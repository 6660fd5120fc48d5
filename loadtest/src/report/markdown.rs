//! Keeps the results in a documentation page current.

use super::{format_cell, format_comparison, format_heading, plot};
use crate::results::Results;
use anyhow::{Context, Result};
use std::fs;
use std::path::{Path, PathBuf};

const START: &str = "<!-- results -->";
const END: &str = "<!-- end of results -->";

/// A Markdown page whose results lie between two marks.
pub struct Page(PathBuf);

impl Page {
    pub fn open(path: &Path) -> Result<Self> {
        let page = Self(path.into());
        page.split_at_markers()?;
        Ok(page)
    }

    /// The text before and after the results.
    fn split_at_markers(&self) -> Result<(String, String)> {
        let name = self.0.display();
        let text = fs::read_to_string(&self.0).with_context(|| format!("cannot read {name}"))?;
        let parts = text
            .split_once(START)
            .and_then(|(before, rest)| Some((before.into(), rest.split_once(END)?.1.into())));
        parts.with_context(|| format!("{name} needs the lines {START} and {END}"))
    }

    /// Replaces the results, and writes their plot beside the page.
    pub fn rewrite(&self, results: &Results) -> Result<()> {
        let (before, after) = self.split_at_markers()?;
        let plot = self.0.with_extension("svg");
        fs::write(&plot, plot::draw_overview(results))?;
        let plot = plot.file_name().unwrap_or_default().display();
        let mut text = format!(
            "{}\n![The first figure of each scenario, as bars]({plot})\n\n",
            format_table(results)
        );
        for (label, fact) in &results.conditions {
            text += &format!("- **{label}:** {fact}\n");
        }
        Ok(fs::write(
            &self.0,
            format!("{before}{START}\n{text}{END}{after}"),
        )?)
    }
}

fn format_table(results: &Results) -> String {
    let mut servers = Vec::new();
    for row in results
        .scenarios
        .iter()
        .flat_map(|scenario_result| &scenario_result.servers)
    {
        if !servers.contains(&row.server) {
            servers.push(row.server.clone());
        }
    }
    let line = |first: [&str; 3], rest: &[String]| {
        let cells = first.into_iter().chain(rest.iter().map(String::as_str));
        let cells: Vec<_> = cells.map(|cell| cell.replace('|', "\\|")).collect();
        format!("| {} |\n", cells.join(" | "))
    };
    let mut text = line(
        ["scenario", "figure", "Tambour against the best peer"],
        &servers,
    );
    text += &format!("{}|\n", "|---".repeat(servers.len() + 3));
    for scenario_result in &results.scenarios {
        let mut headline = Some((
            format_heading(scenario_result),
            format_comparison(scenario_result).unwrap_or_default(),
        ));
        for metric in scenario_result.list_metrics() {
            if metric.is_detail() {
                continue;
            }
            let figure = |server: &String| {
                let row = scenario_result
                    .servers
                    .iter()
                    .find(|row| row.server == *server);
                row.map_or(String::new(), |row| format_cell(row, metric))
            };
            let figures: Vec<_> = servers.iter().map(figure).collect();
            let (title, format_comparison) = headline.take().unwrap_or_default();
            text += &line([&title, metric.get_label(), &format_comparison], &figures);
        }
    }
    text
}
