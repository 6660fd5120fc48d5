//! One round of one scenario: a fresh process of every server, measured in alternation.
//!
//! A shared machine's speed drifts by tens of percent within seconds. So all the servers of a rate
//! scenario run at once, with every load but one paused, and the unpaused load changes after each
//! short window. Windows with the same index are close in time, and reports compare them in pairs.

use crate::measure::{self, Load};
use crate::process::{Gauge, RunningServer};
use crate::results::{Figures, Row};
use crate::scenario::Scenario;
use anyhow::Result;
use std::thread;
use std::time::Duration;

pub struct Round<'a> {
    pub scenario: &'a Scenario,
    pub index: usize,
    /// The measured time for each server.
    pub duration: Duration,
    /// Starts the server of the row with this index.
    pub start_server: &'a dyn Fn(usize) -> Result<Box<dyn RunningServer>>,
}

impl Round<'_> {
    /// Adds this round to each of `rows` that has not failed.
    pub fn run(&self, rows: &mut [Row]) {
        let mut row_indexes: Vec<usize> = (0..rows.len()).collect();
        row_indexes.rotate_left(self.index % rows.len());
        row_indexes.retain(|&index| rows[index].error.is_none());
        match self.scenario.get_window() {
            Some(window) => {
                let window_count = self.duration.div_duration_f64(window).round().max(1.0);
                self.alternate(rows, &row_indexes, window, window_count as usize);
            }
            // Memory and latency are measured once, on a server that has the core to itself.
            None => {
                for index in row_indexes {
                    self.alternate(rows, &[index], self.duration, 1);
                }
            }
        }
    }

    fn alternate(
        &self,
        rows: &mut [Row],
        row_indexes: &[usize],
        window: Duration,
        window_count: usize,
    ) {
        let mut measurements: Vec<(usize, Result<Measurement<'_>>)> = row_indexes
            .iter()
            .map(|&index| (index, self.start_measurement(index)))
            .collect();
        for _ in 0..window_count {
            for (_, state) in &mut measurements {
                if let Ok(measurement) = state
                    && let Err(error) = measurement.add_window(window)
                {
                    *state = Err(error);
                }
            }
            // In a fixed order, steady drift would always favor the same server.
            measurements.reverse();
        }
        for (index, state) in measurements {
            rows[index].record_round(state.and_then(|each| each.finish(self.index == 0)));
        }
    }

    fn start_measurement(&self, row_index: usize) -> Result<Measurement<'_>> {
        let mut server = (self.start_server)(row_index)?;
        let load = measure::start_load(self.scenario, &mut *server);
        Ok(Measurement {
            load: check_server(load, &mut *server)?,
            server,
            windows: Vec::new(),
        })
    }
}

struct Measurement<'a> {
    load: Box<dyn Load + 'a>,
    server: Box<dyn RunningServer>,
    windows: Vec<Figures>,
}

impl Measurement<'_> {
    fn add_window(&mut self, window: Duration) -> Result<()> {
        let figures = self.load.measure_window(&mut *self.server, window);
        self.windows.push(check_server(figures, &mut *self.server)?);
        Ok(())
    }

    fn finish(mut self, compare_bodies: bool) -> Result<Vec<Figures>> {
        check_server(self.load.finish(compare_bodies), &mut *self.server)?;
        Ok(self.windows)
    }
}

/// Returns `result`, unless `server` has exited: its output then explains more than a socket error.
fn check_server<T>(result: Result<T>, server: &mut dyn RunningServer) -> Result<T> {
    if result.is_err() {
        // An exiting process closes its sockets before it can be waited for.
        thread::sleep(Duration::from_millis(200));
    }
    server.read(Gauge::Cpu)?;
    result
}
