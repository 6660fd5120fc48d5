use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use tambour::coroutine::{Change, State};
use tambour::observe::{Account, WaitTarget, account};
use tambour::routing::get;
use tambour::{Router, Runtime};
use tambour_services::{wait_for_value, wait_until};

use crate::{TestServer, build_observed_runtime, create_quiet_builder, millis, with_clones};

#[track_caller]
fn assert_causes_add_up(account: &Account) {
    let causes = account.parked_by_cause();
    let sum: Duration = causes.iter().map(|(_, time)| time).sum();
    assert_eq!(account.parked, sum);
}

#[test]
fn waits_are_charged_to_their_call_and_their_peer_or_lock() {
    for host in ["127.0.0.1:0", tambour_services::ipv6_loopback()] {
        let listener = TcpListener::bind(host).unwrap();
        let (peer, observer) = (
            listener.local_addr().unwrap(),
            create_quiet_builder().build().unwrap(),
        );
        let (runtime, lock) = (build_observed_runtime(&observer), Arc::new(Mutex::new(())));
        let (guard, start) = (lock.lock().unwrap(), Instant::now());
        let task = runtime.spawn(with_clones!(lock => {
            thread::sleep(millis(20));
            TcpStream::connect(peer).unwrap().read_exact(&mut [0]).unwrap();
            drop(lock.lock());
            account().unwrap()
        }));
        let find_wait = |is_target: &dyn Fn(WaitTarget) -> bool| {
            let dump = tambour::dump();
            let mut tasks = dump.groups().iter().flat_map(|group| &group.coroutines);
            tasks.any(|coroutine| is_target(coroutine.on)).then_some(())
        };
        let is_near_lock = |address: usize| address.abs_diff(Arc::as_ptr(&lock) as usize) < 8;
        let is_the_lock = |on| matches!(on, WaitTarget::Lock(address) if is_near_lock(address));
        let mut stream = listener.accept().unwrap().0;
        wait_for_value("a read", || find_wait(&|on| on == WaitTarget::Peer(peer)));
        thread::sleep(millis(30));
        stream.write_all(b"x").unwrap();
        wait_for_value("a wait for the lock", || find_wait(&is_the_lock));
        thread::sleep(millis(30));
        drop(guard);

        let account = task.join().unwrap();
        let causes = account.parked_by_cause();
        let get_time = |call: &str, on: &dyn Fn(WaitTarget) -> bool| {
            let entry = causes
                .iter()
                .find(|(cause, _)| cause.call.contains(call) && on(cause.on));
            entry.unwrap_or_else(|| panic!("no {call} in {account}")).1
        };
        assert!(get_time("sleep", &|on| on == WaitTarget::None) > millis(0));
        assert!(get_time("recv", &|on| on == WaitTarget::Peer(peer)) > millis(0));
        assert!(get_time("futex", &is_the_lock) > millis(0));
        assert_causes_add_up(&account);
        let total_time = account.cpu + account.parked + account.queued;
        assert!(
            millis(79) <= total_time && total_time <= start.elapsed().mul_f64(1.01),
            "{account}"
        );
    }
}

#[test]
fn two_cpu_bound_tasks_are_charged_for_cpu_and_for_queue_time() {
    let observer = create_quiet_builder().build().unwrap();
    let runtime = build_observed_runtime(&observer);
    let spin = || {
        while account().unwrap().preemptions < 20 {}
        account().unwrap()
    };
    for hog in [runtime.spawn(spin), runtime.spawn(spin)] {
        let account = hog.join().unwrap();
        assert!(
            account.resumes >= 20 && account.cpu > millis(1) && account.queued > millis(0),
            "{account}"
        );
        assert_eq!(account.parked, millis(0));
    }
    assert!(observer.totals().routes[""].preemptions >= 40);
}

#[test]
fn each_request_of_a_connection_has_its_own_account() {
    let count_causes = || format!("<{}>", account().unwrap().parked_by_cause().len());
    let sleep_and_count = move || {
        thread::sleep(millis(50));
        count_causes()
    };
    let app = Router::new()
        .route("/sleep", get(sleep_and_count))
        .route("/", get(count_causes));
    let observer = create_quiet_builder().build().unwrap();
    let server = TestServer::start(app, Some(&observer));
    let (mut stream, mut responses) = (TcpStream::connect(server.address).unwrap(), String::new());
    let requests = "GET /sleep HTTP/1.1\r\nHost: x\r\n\r\nGET / HTTP/1.0\r\n\r\n";
    stream.write_all(requests.as_bytes()).unwrap();
    stream.read_to_string(&mut responses).unwrap();
    assert!(
        responses.contains("<1>") && responses.ends_with("<0>"),
        "{responses}"
    );
    let routes = observer.totals().routes;
    assert!(routes["/sleep"].parked > millis(0) && routes["/sleep"].latency.sum >= millis(49));
    assert_eq!(routes["/"].parked, millis(0));
}

#[test]
fn causes_past_the_sixth_are_added_up() {
    let observer = create_quiet_builder().build().unwrap();
    let wait_on_nine_keys = || {
        let pairs: [(Mutex<()>, Condvar); 9] = Default::default();
        for (mutex, condvar) in &pairs {
            drop(condvar.wait_timeout(mutex.lock().unwrap(), millis(20)));
        }
        account().unwrap()
    };
    let account = build_observed_runtime(&observer)
        .spawn(wait_on_nine_keys)
        .join()
        .unwrap();
    let causes = account.parked_by_cause();
    assert_eq!((causes.len(), causes[6].0.call), (7, "other"), "{account}");
    assert_causes_add_up(&account);
}

#[test]
fn there_is_no_account_without_an_observer() {
    assert!(account().is_none());
    assert!(
        Runtime::new()
            .unwrap()
            .spawn(account)
            .join()
            .unwrap()
            .is_none()
    );
}

#[test]
fn a_user_listener_works_beside_an_observer() {
    let (observer, states) = (
        create_quiet_builder().build().unwrap(),
        Arc::new(Mutex::new(Vec::new())),
    );
    let recorded_states = states.clone();
    let listener = move |change: Change| recorded_states.lock().unwrap().push(change.to);
    let builder = Runtime::builder().observer(&observer).listener(listener);
    let runtime = builder.slice(millis(60_000)).build().unwrap();
    runtime.spawn(tambour::yield_now).join().unwrap();
    wait_until("the task completes", || states.lock().unwrap().len() == 4);
    let yielded = State::Suspended { preempted: false };
    assert_eq!(
        *states.lock().unwrap(),
        [State::Running, yielded, State::Running, State::Complete]
    );
}
