//! Sizes the requests of CPU hogs for one server, and measures their progress.

use crate::client::{Client, Exchange};
use anyhow::{Context, Result};
use std::time::Duration;

/// The request under `hog_path` that takes `duration` on this server, and the steps a second of a
/// hog that has the core to itself.
pub(super) fn calibrate_hog(
    control: &mut Client,
    hog_path: &str,
    duration: Duration,
) -> Result<(Exchange, f64)> {
    let build_request = |steps: u64| Exchange::get(&format!("{hog_path}/{steps}"), "done");
    let (mut steps, mut max_speed) = (1, 0.0_f64);
    for _ in 0..6 {
        let request = build_request(steps);
        let (speed, _) = measure_hog_speed(control, |control| control.check(&request))?;
        max_speed = max_speed.max(speed);
        steps = ((max_speed * duration.as_secs_f64()).round() as u64).max(1);
    }
    Ok((build_request(steps), max_speed))
}

/// The steps a second of all hogs together, by the server's count and clock, while `action` runs.
pub(super) fn measure_hog_speed<T>(
    control: &mut Client,
    action: impl FnOnce(&mut Client) -> Result<T>,
) -> Result<(f64, T)> {
    let read_progress = |control: &mut Client| -> Result<(f64, f64)> {
        let text = control.get_text("/progress")?;
        let (steps, nanoseconds) = text.split_once(' ').context("wrong reply from /progress")?;
        Ok((steps.parse()?, nanoseconds.parse()?))
    };
    let before = read_progress(control)?;
    let value = action(control)?;
    let after = read_progress(control)?;
    Ok(((after.0 - before.0) * 1e9 / (after.1 - before.1), value))
}
