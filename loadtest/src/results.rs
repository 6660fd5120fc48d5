//! What a run found: the contents of results.json.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// What one window measured.
pub type Figures = Vec<(Metric, f64)>;

#[derive(Serialize, Deserialize)]
pub struct Results {
    /// Labelled facts about the machine and the settings.
    pub conditions: Vec<(String, String)>,
    pub scenarios: Vec<ScenarioResult>,
}

impl Results {
    pub fn list_failures(&self) -> Vec<String> {
        let mut failures = Vec::new();
        for scenario_result in &self.scenarios {
            for Row { server, error, .. } in &scenario_result.servers {
                failures.extend(
                    error
                        .iter()
                        .map(|why| format!("{} on {server}: {why}", scenario_result.name)),
                );
            }
        }
        failures
    }
}

/// One scenario's results.
#[derive(Serialize, Deserialize)]
pub struct ScenarioResult {
    pub name: String,
    pub title: String,
    pub connections: u32,
    /// In an overload scenario, the offered load as a multiple of the capacity.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub load_factor: Option<f64>,
    pub servers: Vec<Row>,
}

impl ScenarioResult {
    /// What was measured, the headline first.
    pub fn list_metrics(&self) -> Vec<Metric> {
        let measured = self.servers.iter().find(|row| !row.metrics.is_empty());
        measured.map_or(Vec::new(), |row| row.metrics.keys().copied().collect())
    }

    /// The peer that `own_row` does worst against on the first metric, and how many times better
    /// than that peer it is.
    pub fn compare_with_best_peer(&self, own_row: &Row) -> Option<(&str, f64)> {
        let metric = *self.list_metrics().first()?;
        let own_series = own_row.metrics.get(&metric)?;
        let peers = self.servers.iter();
        let peers = peers.filter(|row| !row.is_tambour() && row.server != "floor");
        let ratios = peers.filter_map(|row| {
            let peer_series = row.metrics.get(&metric)?;
            let ratio = if metric.is_higher_better() {
                own_series.compute_ratio(peer_series)
            } else {
                peer_series.compute_ratio(own_series)
            };
            ratio.is_finite().then_some((&*row.server, ratio))
        });
        ratios.min_by(|a, b| a.1.total_cmp(&b.1))
    }
}

/// One server in one scenario. If any round failed, it has an error and no figures.
#[derive(Serialize, Deserialize)]
pub struct Row {
    pub server: String,
    pub metrics: BTreeMap<Metric, Series>,
    pub error: Option<String>,
}

impl Row {
    pub fn new(server: &str) -> Self {
        Self {
            server: server.into(),
            metrics: BTreeMap::new(),
            error: None,
        }
    }

    /// Whether the server is one of the ways of using Tambour, and so not a peer. A program counts
    /// by its file name.
    pub fn is_tambour(&self) -> bool {
        let file_name = self.server.rsplit('/').next().unwrap_or_default();
        file_name.starts_with("tambour")
    }

    /// Adds a round, given as its windows.
    pub fn record_round(&mut self, round: anyhow::Result<Vec<Figures>>) {
        match round {
            Ok(windows) => {
                let mut values: BTreeMap<Metric, Vec<f64>> = BTreeMap::new();
                for (metric, value) in windows.into_iter().flatten() {
                    values.entry(metric).or_default().push(value);
                }
                for (metric, windows) in values {
                    self.metrics.entry(metric).or_default().push_round(windows);
                }
            }
            Err(error) => {
                self.metrics.clear();
                self.error = Some(format!("{error:#}"));
            }
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Series {
    pub median: f64,
    pub min: f64,
    pub max: f64,
    /// The median of each round's windows.
    pub rounds: Vec<f64>,
    /// Every window of every round. Those with the same index were measured close in time.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub windows: Vec<f64>,
}

fn compute_median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    let last = values.len() - 1;
    f64::midpoint(values[last / 2], values[last.div_ceil(2)])
}

impl Series {
    fn push_round(&mut self, windows: Vec<f64>) {
        self.windows.extend(&windows);
        self.rounds.push(compute_median(windows));
        self.median = compute_median(self.rounds.clone());
        self.min = self.rounds.iter().copied().fold(f64::INFINITY, f64::min);
        self.max = self.rounds.iter().copied().fold(0.0, f64::max);
    }

    /// The median of the ratios of paired windows. Results without windows give that of the medians.
    fn compute_ratio(&self, divisor: &Self) -> f64 {
        let pairs = self.windows.iter().zip(&divisor.windows);
        let ratios: Vec<f64> = pairs.map(|(own, other)| own / other).collect();
        if ratios.is_empty() {
            self.median / divisor.median
        } else {
            compute_median(ratios)
        }
    }

    /// Half the range of the rounds, as a percentage of their median.
    pub fn compute_spread(&self) -> Option<f64> {
        (self.rounds.len() > 1 && self.median > 0.0)
            .then(|| 50.0 * (self.max - self.min) / self.median)
    }
}

/// The order here is the order in reports.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    RepliesPerCpuSecond,
    RepliesPerSecond,
    ServerCpuPercent,
    GoodputPercent,
    P99Ms,
    P50Ms,
    MaxMs,
    HogCpuPercent,
    RefusedPercent,
    RecoveryMs,
    BytesPerConnection,
    CompressedBytes,
}

impl Metric {
    pub fn get_label(self) -> &'static str {
        match self {
            Self::RepliesPerCpuSecond => "replies per CPU second",
            Self::RepliesPerSecond => "replies per second",
            Self::ServerCpuPercent => "server CPU",
            Self::GoodputPercent => "goodput, of capacity",
            Self::RefusedPercent => "refused with 503",
            Self::RecoveryMs => "time to recover",
            Self::CompressedBytes => "compressed body",
            Self::P99Ms => "p99 latency",
            Self::P50Ms => "median latency",
            Self::MaxMs => "worst latency",
            Self::HogCpuPercent => "hogs' share of the core",
            Self::BytesPerConnection => "memory per connection",
        }
    }

    /// Whether only the full tables show it.
    pub fn is_detail(self) -> bool {
        matches!(
            self,
            Self::ServerCpuPercent | Self::P50Ms | Self::MaxMs | Self::RefusedPercent
        )
    }

    pub fn is_higher_better(self) -> bool {
        matches!(
            self,
            Self::RepliesPerCpuSecond
                | Self::RepliesPerSecond
                | Self::HogCpuPercent
                | Self::GoodputPercent
        )
    }

    /// `value` to three or so digits, with its unit.
    pub fn format_value(self, value: f64) -> String {
        let (value, unit) = match self {
            Self::ServerCpuPercent
            | Self::HogCpuPercent
            | Self::GoodputPercent
            | Self::RefusedPercent => return format!("{value:.0}%"),
            Self::P99Ms | Self::P50Ms | Self::MaxMs | Self::RecoveryMs => (value, " ms"),
            Self::CompressedBytes => return format!("{value:.0} B"),
            Self::BytesPerConnection if value < 1e3 => return format!("{value:.0} B"),
            Self::BytesPerConnection => (value / 1e3, " KB"),
            _ if value < 1e3 => (value, ""),
            _ => (value / 1e3, "k"),
        };
        let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
        format!("{value:.decimals$}{unit}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_row(server: &str, metric: Metric, rounds: &[f64]) -> Row {
        let mut row = Row::new(server);
        for &value in rounds {
            row.record_round(Ok(vec![vec![(metric, value)]]));
        }
        row
    }

    #[test]
    fn rounds_give_their_median_and_spread() {
        let series = |rounds| {
            build_row("", Metric::P99Ms, rounds)
                .metrics
                .pop_first()
                .unwrap()
                .1
        };
        let (odd, even) = (series(&[30.0, 10.0, 20.0]), series(&[4.0, 1.0, 9.0, 2.0]));
        assert_eq!((odd.median, odd.compute_spread()), (20.0, Some(50.0)));
        assert_eq!((even.median, even.min, even.max), (3.0, 1.0, 9.0));
    }

    #[test]
    fn the_comparison_is_with_the_best_peer_and_shows_a_loss() {
        let scenario_result = |metric| {
            let figures = [
                ("tambour", 4.0),
                ("axum", 2.0),
                ("go", 8.0),
                ("floor", 16.0),
            ];
            let servers = figures
                .map(|(name, value)| build_row(name, metric, &[value]))
                .into();
            ScenarioResult {
                name: String::new(),
                title: String::new(),
                connections: 1,
                load_factor: None,
                servers,
            }
        };
        let result = scenario_result(Metric::RepliesPerSecond);
        assert_eq!(
            result.compare_with_best_peer(&result.servers[0]),
            Some(("go", 0.5))
        );
        let result = scenario_result(Metric::P99Ms);
        assert_eq!(
            result.compare_with_best_peer(&result.servers[0]),
            Some(("axum", 0.5))
        );
    }

    #[test]
    fn the_ratio_is_the_median_over_paired_windows() {
        let metric = Metric::RepliesPerSecond;
        // The machine slows down fourfold in the middle of the second pair.
        let own = build_row("tambour", metric, &[80.0, 80.0, 20.0]);
        let peer = build_row("axum", metric, &[40.0, 10.0, 10.0]);
        let (own, peer) = (&own.metrics[&metric], &peer.metrics[&metric]);
        assert_eq!(own.median / peer.median, 8.0);
        assert_eq!(own.compute_ratio(peer), 2.0);
    }
}
