//! Times libraries with per-thread tables before, during and after a burst of tasks that use them.
//!
//! `cargo run --release -p tambour-telemetry --example table_costs -- 10000`

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

use arc_swap::ArcSwap;
use tambour_services::Latch;
use thread_local::ThreadLocal;

/// Longer than an unused coroutine stays in its pool.
const POOL_RETIREMENT_TIME: Duration = Duration::from_secs(15);

type Operation<'a> = (&'static str, &'a (dyn Fn() + Sync));

/// Times each operation in a new task, which during the burst is one of its last.
fn print_costs(phase: &str, operations: &[Operation<'_>]) {
    println!("{phase}");
    tambour::scope(|scope| {
        scope.spawn(|| {
            for (name, operation) in operations {
                operation();
                let (start, mut count) = (Instant::now(), 0);
                while start.elapsed() < Duration::from_millis(200) {
                    (0..128).for_each(|_| operation());
                    count += 128;
                }
                println!("  {name:36} {:.1?}", start.elapsed() / count);
            }
        });
    });
}

fn main() {
    let task_count = env::args()
        .nth(1)
        .map_or(10_000, |text| text.parse().expect("a task count"));
    tracing_subscriber::fmt().init();
    let (table, shared) = (ThreadLocal::<u64>::new(), ArcSwap::from_pointee(0));
    let per_task: [Operation<'_>; 4] = [
        ("tracing: create and close a span", &|| {
            drop(tracing::info_span!("span").entered())
        }),
        ("thread_local: get", &|| {
            _ = black_box(table.get_or_default())
        }),
        ("crossbeam-epoch: pin", &|| drop(crossbeam_epoch::pin())),
        ("arc-swap: load", &|| drop(shared.load())),
    ];
    let whole_table: [Operation<'_>; 2] = [
        ("thread_local: iterate", &|| {
            _ = black_box(table.iter().count())
        }),
        ("arc-swap: store", &|| shared.store(Arc::new(1))),
    ];
    let operations = [&per_task[..], &whole_table].concat();

    print_costs("before", &operations);
    let latch = Latch::default();
    tambour::scope(|scope| {
        let start = Instant::now();
        for _ in 0..task_count {
            scope.spawn(|| {
                per_task.iter().for_each(|(_, operation)| operation());
                latch.wait();
            });
        }
        latch.wait_for_arrivals(task_count);
        println!("started {task_count} tasks in {:.1?}", start.elapsed());
        print_costs("during", &operations);
        latch.open();
    });
    thread::sleep(POOL_RETIREMENT_TIME);
    print_costs("after", &operations);
}
