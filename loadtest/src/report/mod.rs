//! The results as text, HTML and Markdown.

mod curves;
pub mod html;
pub mod markdown;
mod plot;
pub mod terminal;

use crate::results::{Metric, Row, ScenarioResult};

/// The width of one chart.
const WIDTH: f64 = 440.0;
const TAMBOUR_COLOR: &str = "#e8590c";

/// Makes `text` safe in HTML and SVG.
fn escape_markup(text: &str) -> String {
    let text = text.replace('&', "&amp;").replace('"', "&quot;");
    text.replace('<', "&lt;").replace('>', "&gt;")
}

fn format_heading(scenario_result: &ScenarioResult) -> String {
    match scenario_result.connections {
        0 | 1 => scenario_result.title.clone(),
        count => format!("{}, {count} connections", scenario_result.title),
    }
}

/// The median, and its spread if there was more than one round.
fn format_cell(row: &Row, metric: Metric) -> String {
    let Some(series) = row.metrics.get(&metric) else {
        return "failed".into();
    };
    let spread = series
        .compute_spread()
        .map(|spread| format!(" ±{spread:.0}%"));
    metric.format_value(series.median) + &spread.unwrap_or_default()
}

/// A line of labels, then a line for each server.
fn build_grid(scenario_result: &ScenarioResult) -> Vec<Vec<String>> {
    let metrics = scenario_result.list_metrics();
    let mut labels = vec![String::from("server")];
    labels.extend(metrics.iter().map(|metric| metric.get_label().into()));
    let line = |row: &Row| {
        let mut line = vec![row.server.clone()];
        line.extend(metrics.iter().map(|&metric| format_cell(row, metric)));
        line
    };
    [labels]
        .into_iter()
        .chain(scenario_result.servers.iter().map(line))
        .collect()
}

/// How each way of using Tambour compares with the best peer.
fn format_comparison(scenario_result: &ScenarioResult) -> Option<String> {
    let format_ratio = |row: &Row| -> Option<String> {
        let (peer, ratio) = scenario_result.compare_with_best_peer(row)?;
        let side = if ratio < 1.0 { "behind" } else { "ahead of" };
        let prefix = match row.server.as_str() {
            "tambour" => String::new(),
            name => format!("{name} "),
        };
        Some(format!("{prefix}{ratio:.2}×, {side} {peer}"))
    };
    let own_rows = scenario_result
        .servers
        .iter()
        .filter(|row| row.is_tambour());
    let ratios: Vec<String> = own_rows.filter_map(format_ratio).collect();
    (!ratios.is_empty()).then(|| ratios.join("; "))
}
