//! One self-contained page, with no script and nothing to fetch.

use super::{build_grid, escape_markup, format_comparison, format_heading, plot};
use crate::results::Results;

pub fn render_page(results: &Results) -> String {
    let mut body = String::new();
    for failure in results.list_failures() {
        body += &format!(
            "<p class=\"failure\">Failed: {}</p>\n",
            escape_markup(&failure)
        );
    }
    body += "<table class=\"facts\">\n";
    for (label, fact) in &results.conditions {
        body += &format!(
            "<tr><th>{}</th><td>{}</td></tr>\n",
            escape_markup(label),
            escape_markup(fact)
        );
    }
    body += "</table>\n";
    if let Some(curves) = plot::draw_overload(results) {
        body += &format!("<h2>Overload</h2>\n{curves}");
    }
    for scenario_result in &results.scenarios {
        body += &format!(
            "<h2>{}</h2>\n",
            escape_markup(&format_heading(scenario_result))
        );
        if let Some(format_comparison) = format_comparison(scenario_result) {
            body += &format!(
                "<p>Tambour against the best peer: <b>{}</b></p>\n",
                escape_markup(&format_comparison)
            );
        }
        for metric in scenario_result.list_metrics() {
            if !metric.is_detail() && scenario_result.load_factor.is_none() {
                body += &plot::draw_chart(scenario_result, metric);
            }
        }
        body += "<table>\n";
        for (index, line) in build_grid(scenario_result).iter().enumerate() {
            let tag = if index == 0 { "th" } else { "td" };
            let cells = line
                .iter()
                .map(|cell| format!("<{tag}>{}</{tag}>", escape_markup(cell)));
            body += &format!("<tr>{}</tr>\n", cells.collect::<String>());
        }
        body += "</table>\n";
    }
    include_str!("page.html").replace("<!-- results -->", &body)
}
