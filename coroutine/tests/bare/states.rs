use crate::run_in_subprocess;
use std::hint::black_box;
use std::os::unix::process::ExitStatusExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tambour_coroutine::{Change, Coroutine, Label, State, set_label, yield_now};

const LONG_SLICE: Duration = Duration::from_secs(60);

#[test]
fn a_listener_sees_every_change_in_order() {
    let transitions = Arc::new(Mutex::new(Vec::new()));
    let log = transitions.clone();
    let listener = move |change: Change| log.lock().unwrap().push((change.from, change.to));
    let coroutine = Coroutine::new(yield_now)
        .unwrap()
        .slice(LONG_SLICE)
        .listener(listener);
    assert_eq!(coroutine.state(), State::Ready);
    coroutine.join().unwrap();
    let yielded = State::Suspended { preempted: false };
    let expected = [
        (State::Ready, State::Running),
        (State::Running, yielded),
        (yielded, State::Running),
        (State::Running, State::Complete),
    ];
    assert_eq!(*transitions.lock().unwrap(), expected);
}

#[test]
fn a_panic_ends_in_error_and_reaches_the_joiner() {
    let mut coroutine = Coroutine::new(|| std::panic::panic_any(7u8))
        .unwrap()
        .slice(LONG_SLICE);
    assert_eq!(coroutine.resume(), State::Error);
    assert_eq!(coroutine.resume(), State::Error);
    assert_eq!(coroutine.join().unwrap_err().downcast_ref(), Some(&7u8));
}

#[test]
fn dropping_drops_an_unstarted_closure_and_leaves_a_started_one() {
    let token = Arc::new(());
    let create_coroutine = || {
        let token_clone = token.clone();
        let body = move || {
            yield_now();
            drop(token_clone);
        };
        Coroutine::new(body).unwrap().slice(LONG_SLICE)
    };
    drop(create_coroutine());
    assert_eq!(Arc::strong_count(&token), 1);
    create_coroutine().resume();
    assert_eq!(Arc::strong_count(&token), 2);
}

#[test]
fn a_stack_holds_nearly_two_mebibytes() {
    let coroutine = Coroutine::new(|| black_box(&[black_box(1u8); 1900 << 10]).len());
    assert_eq!(coroutine.unwrap().join().unwrap(), 1900 << 10);
}

#[test]
fn a_stack_that_cannot_be_mapped_is_an_error() {
    assert!(Coroutine::with_stack_size(usize::MAX, || ()).is_err());
    assert!(Coroutine::with_stack_size(usize::MAX - (1 << 20), || ()).is_err());
}

fn recurse(depth: u64) -> u64 {
    if black_box(depth) == u64::MAX {
        0
    } else {
        black_box(&[recurse(depth + 1); 20])[3]
    }
}

#[test]
fn an_overflow_names_the_coroutine_and_aborts() {
    let output = run_in_subprocess(|| {
        let body = || {
            set_label(&Label("/deep"));
            recurse(0)
        };
        let _ = Coroutine::with_stack_size(256 << 10, body).unwrap().join();
    });
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        message.contains("coroutine 1 (/deep) has overflowed its stack of 256 KiB"),
        "{message}"
    );
    assert!(message.contains("stack_size"));
    assert_eq!(output.status.signal(), Some(libc::SIGABRT));
}

#[test]
fn a_threads_overflow_is_still_reported_by_std() {
    let output = run_in_subprocess(|| {
        Coroutine::new(|| ()).unwrap().join().unwrap();
        let _ = std::thread::spawn(|| recurse(0)).join();
    });
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("fatal runtime error: stack overflow")
    );
}

#[test]
fn another_fault_still_kills_by_its_own_signal() {
    let output = run_in_subprocess(|| {
        // SAFETY: none; this process is expected to crash.
        let _ = Coroutine::new(|| unsafe { black_box(8 as *mut u8).write_volatile(1) })
            .unwrap()
            .join();
    });
    assert_eq!(output.status.signal(), Some(libc::SIGSEGV));
}
