//! Line charts in SVG of goodput and p99 latency against the offered load.

use super::{TAMBOUR_COLOR, WIDTH, escape_markup};
use crate::results::{Metric, Results, ScenarioResult};

pub const HEIGHT: f64 = 250.0;
const LEFT: f64 = 56.0;
const RIGHT: f64 = 340.0;
const TOP: f64 = 36.0;
const BOTTOM: f64 = 205.0;
const PEER_COLORS: [&str; 3] = ["#4c6ef5", "#2b8a3e", "#868e96"];

/// Two charts side by side, or `None` if `results` has no overload scenario.
pub fn draw_load_curves(results: &Results) -> Option<String> {
    let scenarios = results.scenarios.iter();
    let points: Vec<(f64, &ScenarioResult)> = scenarios
        .filter_map(|each| Some((each.load_factor?, each)))
        .collect();
    points.first()?;
    let goodput = draw_curves(&points, Metric::GoodputPercent, 100.0);
    let latency = draw_curves(&points, Metric::P99Ms, 1000.0);
    Some(format!(
        "{goodput}<g transform=\"translate({WIDTH} 0)\">\n{latency}</g>\n"
    ))
}

/// One line for each server. The load is on a logarithmic axis from 0.5 to 10, and `metric` on a
/// linear one from zero to `axis_max`.
fn draw_curves(points: &[(f64, &ScenarioResult)], metric: Metric, axis_max: f64) -> String {
    let get_x = |load_factor: f64| LEFT + (RIGHT - LEFT) * (load_factor / 0.5).log(20.0);
    let get_y = |value: f64| BOTTOM - (BOTTOM - TOP) * (value / axis_max).min(1.05);
    let mut svg = format!(
        "<text y=\"16\" font-weight=\"bold\">Under overload: {}</text>\n\
         <text x=\"{LEFT}\" y=\"{}\" fill=\"#666\">offered load, as a multiple of the capacity</text>\n",
        metric.get_label(),
        BOTTOM + 34.0
    );
    for value in [0.0, axis_max / 2.0, axis_max] {
        let (y, label) = (get_y(value), metric.format_value(value));
        svg += &format!(
            "<path d=\"M{LEFT} {y}H{RIGHT}\" stroke=\"#ddd\"/>\
             <text x=\"{}\" y=\"{}\" text-anchor=\"end\">{label}</text>\n",
            LEFT - 6.0,
            y + 4.0
        );
    }
    for (load_factor, _) in points {
        let (x, y) = (get_x(*load_factor), BOTTOM + 17.0);
        svg +=
            &format!("<text x=\"{x:.1}\" y=\"{y}\" text-anchor=\"middle\">{load_factor}×</text>\n");
    }
    for (index, row) in points[0].1.servers.iter().enumerate() {
        let color = if row.is_tambour() {
            TAMBOUR_COLOR
        } else {
            PEER_COLORS[index % PEER_COLORS.len()]
        };
        let coordinates = points.iter().filter_map(|(load_factor, scenario)| {
            let value = scenario.servers.get(index)?.metrics.get(&metric)?.median;
            Some(format!("{:.1},{:.1} ", get_x(*load_factor), get_y(value)))
        });
        svg += &format!(
            "<polyline points=\"{}\" fill=\"none\" stroke=\"{color}\" stroke-width=\"2\"/>\
             <text x=\"{}\" y=\"{}\" fill=\"{color}\">{}</text>\n",
            coordinates.collect::<String>(),
            RIGHT + 12.0,
            TOP + 12.0 + 18.0 * index as f64,
            escape_markup(&row.server)
        );
    }
    svg
}
