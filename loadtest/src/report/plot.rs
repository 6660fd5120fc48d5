//! Bar charts in SVG. Every axis is linear and starts at zero.

use super::{TAMBOUR_COLOR, WIDTH, curves, escape_markup, format_heading};
use crate::results::{Metric, Results, ScenarioResult};

const BARS_START: f64 = 96.0;
const MAX_BAR_WIDTH: f64 = 265.0;
const TOP: f64 = 44.0;
const LINE: f64 = 21.0;

fn compute_height(scenario_result: &ScenarioResult) -> f64 {
    TOP + LINE * scenario_result.servers.len() as f64 + 12.0
}

fn wrap_svg(width: f64, height: f64, content: &str) -> String {
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" \
         viewBox=\"0 0 {width} {height}\" font-family=\"sans-serif\" font-size=\"12\" fill=\"#222\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{content}</svg>\n"
    )
}

/// One metric of one scenario.
pub fn draw_chart(scenario_result: &ScenarioResult, metric: Metric) -> String {
    let content = draw_bars(
        scenario_result,
        metric,
        metric.get_label(),
        describe_direction(metric),
    );
    wrap_svg(WIDTH, compute_height(scenario_result), &content)
}

/// The headline metric of every scenario, in two columns, and then the overload curves.
pub fn draw_overview(results: &Results) -> String {
    let (mut content, mut y) = (String::new(), 8.0);
    let bar_results = results.scenarios.iter();
    let bar_results: Vec<&ScenarioResult> = bar_results
        .filter(|each| each.load_factor.is_none())
        .collect();
    for pair in bar_results.chunks(2) {
        for (scenario_result, x) in pair.iter().zip([8.0, WIDTH + 8.0]) {
            let Some(&metric) = scenario_result.list_metrics().first() else {
                continue;
            };
            let subtitle = format!("{}, {}", metric.get_label(), describe_direction(metric));
            let bars = draw_bars(
                scenario_result,
                metric,
                &format_heading(scenario_result),
                &subtitle,
            );
            content += &format!("<g transform=\"translate({x} {y})\">\n{bars}</g>\n");
        }
        y += pair.iter().copied().map(compute_height).fold(0.0, f64::max);
    }
    if let Some(curves) = curves::draw_load_curves(results) {
        content += &format!("<g transform=\"translate(8 {y})\">\n{curves}</g>\n");
        y += curves::HEIGHT;
    }
    wrap_svg(2.0 * WIDTH + 16.0, y, &content)
}

/// The overload curves alone, if the run has those scenarios.
pub fn draw_overload(results: &Results) -> Option<String> {
    let content = curves::draw_load_curves(results)?;
    Some(wrap_svg(2.0 * WIDTH, curves::HEIGHT, &content))
}

fn describe_direction(metric: Metric) -> &'static str {
    if metric.is_higher_better() {
        "more is better"
    } else {
        "less is better"
    }
}

/// A bar for each median, with a whisker from the lowest round to the highest.
fn draw_bars(
    scenario_result: &ScenarioResult,
    metric: Metric,
    title: &str,
    subtitle: &str,
) -> String {
    let mut svg = format!(
        "<text y=\"16\" font-weight=\"bold\">{}</text>\n<text y=\"33\" fill=\"#666\">{subtitle}</text>\n",
        escape_markup(title)
    );
    let all = scenario_result
        .servers
        .iter()
        .filter_map(|row| row.metrics.get(&metric));
    let largest = all
        .map(|series| series.max)
        .fold(f64::MIN_POSITIVE, f64::max);
    let x = |value: f64| BARS_START + MAX_BAR_WIDTH * (value / largest);
    for (index, row) in scenario_result.servers.iter().enumerate() {
        let y = TOP + LINE * index as f64;
        let (middle, baseline) = (y + 8.0, y + 12.0);
        let name = escape_markup(row.server.rsplit('/').next().unwrap_or_default());
        svg += &format!(
            "<text x=\"{}\" y=\"{baseline}\" text-anchor=\"end\">{name}</text>",
            BARS_START - 8.0
        );
        let Some(series) = row.metrics.get(&metric) else {
            svg += &format!(
                "<text x=\"{BARS_START}\" y=\"{baseline}\" fill=\"#b00020\">failed</text>\n"
            );
            continue;
        };
        let color = match row.server.as_str() {
            _ if row.is_tambour() => TAMBOUR_COLOR,
            "floor" => "#ced4da",
            _ => "#7c9cbf",
        };
        let (low, high) = (x(series.min), x(series.max));
        svg += &format!(
            "<rect x=\"{BARS_START}\" y=\"{y}\" width=\"{:.1}\" height=\"16\" fill=\"{color}\"/>\
             <path d=\"M{low:.1} {middle}H{high:.1}\" stroke=\"#222\"/>\
             <text x=\"{:.1}\" y=\"{baseline}\">{}</text>\n",
            (x(series.median) - BARS_START).max(1.0),
            high + 6.0,
            metric.format_value(series.median),
        );
    }
    svg
}
