//! Random timeouts, cancellations, panics and disconnects over shared connection pools.
//!
//! `SOAK_SEED` and `SOAK_REQUESTS` select another or a longer run.

use super::drivers::*;
use super::{fetch_response, run_on_both_backends, send_request, start_server};
use fastrand::Rng;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, panic, thread};
use tambour::extract::Path;
use tambour::middleware::TimeoutLayer;
use tambour::routing::get;
use tambour::{BoxError, Router, abort_io_on_cancel};
use tambour_services::{TEST_TIMEOUT, wait_until};

const CLIENT_COUNT: u64 = 8;
const TIMEOUT: Duration = Duration::from_millis(25);

/// What one request does, derived from the seed and its id.
#[derive(Clone, Copy)]
struct Scenario {
    driver_index: usize,
    delay: Duration,
    has_timeout: bool,
    aborts_io: bool,
    /// The query runs in a scoped task, which is cancelled after this long.
    cancel_delay: Option<Duration>,
    panics: bool,
    disconnects: bool,
}

impl Scenario {
    fn generate(seed: u64, id: u64) -> Self {
        let mut rng = Rng::with_seed(seed << 32 | id);
        Self {
            driver_index: rng.usize(..3),
            delay: Duration::from_millis(rng.choice([0, 0, 2, 20, 25, 40]).unwrap()),
            has_timeout: rng.u8(..4) != 0,
            aborts_io: rng.bool(),
            cancel_delay: (rng.u8(..4) == 0).then(|| Duration::from_micros(rng.u64(..5000))),
            panics: rng.u8(..16) == 0,
            disconnects: rng.u8(..8) == 0,
        }
    }

    fn run_query(self, drivers: &[Driver], id: u64) -> Result<i64, BoxError> {
        let before_query = || {
            if self.panics {
                panic::resume_unwind(Box::new("a panic while the connection is checked out"));
            }
        };
        let query = || drivers[self.driver_index](id as i64, self.delay, &before_query);
        let query = || {
            if self.aborts_io {
                abort_io_on_cancel(query)
            } else {
                query()
            }
        };
        let Some(cancel_delay) = self.cancel_delay else {
            return query();
        };
        tambour::scope(|scope| {
            let task = scope.spawn(query);
            let _ = tambour::sleep(cancel_delay);
            task.cancel();
            task.join()
                .unwrap_or_else(|panic| panic::resume_unwind(panic))
        })
    }
}

fn read_setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |value| value.parse().expect(name))
}

#[test]
fn every_request_gets_its_own_result() {
    run_on_both_backends(|| {
        let (seed, request_count) = (
            read_setting("SOAK_SEED", 1),
            read_setting("SOAK_REQUESTS", 400),
        );
        let drivers = [
            create_postgres_driver(3),
            create_diesel_driver(3),
            create_redis_driver(3),
        ];
        // Includes the results that no client receives. Each running handler holds a clone.
        let results = Arc::new(Mutex::new(BTreeMap::new()));
        let (shared_drivers, weak_results) = (drivers.clone(), Arc::downgrade(&results));
        let handler = move |Path(id): Path<u64>| {
            let results = weak_results.upgrade().unwrap();
            let value = Scenario::generate(seed, id)
                .run_query(&shared_drivers, id)
                .ok();
            results.lock().unwrap().insert(id, value);
            format!("{value:?}")
        };
        let app = Router::new()
            .route(
                "/true/{id}",
                get(handler.clone()).layer(TimeoutLayer::new(TIMEOUT)),
            )
            .route(
                "/false/{id}",
                get(handler).layer(TimeoutLayer::new(TEST_TIMEOUT)),
            );
        let address = start_server(app);

        let send_one = |id: u64| {
            let scenario = Scenario::generate(seed, id);
            let path = format!("/{}/{id}", scenario.has_timeout);
            if scenario.disconnects {
                drop(send_request(address, &path));
                return "disconnected";
            }
            match fetch_response(address, &path) {
                (200, body) if body == format!("Some({id})") => "answered",
                (200, body) if body == "None" && scenario.aborts_io => "aborted",
                (500, _) if scenario.panics => "panicked",
                (504, _) if scenario.has_timeout => "timed out",
                response => panic!("seed {seed}, request {id}: {response:?}"),
            }
        };
        let mut outcome_counts = BTreeMap::<_, usize>::new();
        thread::scope(|scope| {
            let run_client = |first_id| {
                let ids = (first_id..request_count).step_by(CLIENT_COUNT as usize);
                scope.spawn(|| Vec::from_iter(ids.map(send_one)))
            };
            for client in Vec::from_iter((0..CLIENT_COUNT).map(run_client)) {
                for outcome in client.join().unwrap() {
                    *outcome_counts.entry(outcome).or_default() += 1;
                }
            }
        });
        wait_until("every handler ends", || Arc::strong_count(&results) == 1);

        for (&id, &value) in results.lock().unwrap().iter() {
            let was_aborted = value.is_none() && Scenario::generate(seed, id).aborts_io;
            assert!(
                value == Some(id as i64) || was_aborted,
                "seed {seed}, request {id}: {value:?}"
            );
        }
        assert_eq!(
            outcome_counts.len(),
            5,
            "an outcome never occurred: {outcome_counts:?}"
        );
        drivers.iter().for_each(assert_next_users_get_own_results);
    });
}
