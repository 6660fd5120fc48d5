//! Ordinary code, each workload a function from a seed to a checksum.

use std::backtrace::Backtrace;
use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::ffi::c_void;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::hint::black_box;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Condvar, Mutex, RwLock, mpsc};
use std::time::Duration;
use std::{array, panic, ptr, thread};
use tambour_reactor::coroutine::{Coroutine, sys};
use tambour_reactor::{hold_preemption, scope, spawn};

/// A name, and a function whose result depends on its seed alone.
pub type Workload = (&'static str, fn(u64) -> u64);

pub const ALL: [Workload; 17] = [
    ("allocate", allocate_blocks),
    ("print", print_line),
    ("mutex", lock_mutex),
    ("rwlock", lock_rwlock),
    ("condvar", wait_on_condvar),
    ("channel", use_channel),
    ("thread-local", use_thread_local),
    ("unwind", catch_panic),
    ("backtrace", capture_backtrace),
    ("vectors", compute_vectors),
    ("copy", copy_memory),
    ("static C", call_static_c),
    ("shared C", call_shared_c),
    ("loader lock", wait_in_loader_callback),
    ("raw call", make_raw_syscall),
    ("sockets", echo_over_socket),
    ("nested", run_nested_coroutine),
];

pub fn compute_hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Computes for a few time slices.
fn burn_cpu(seed: u64) -> u64 {
    let rounds = if cfg!(debug_assertions) {
        20_000
    } else {
        150_000
    };
    (0..rounds).fold(seed, |value, round| black_box(value.rotate_left(5) ^ round))
}

fn allocate_blocks(seed: u64) -> u64 {
    let sizes = (0..400).map(|index| {
        (
            index,
            compute_hash((seed, index)) % if index % 50 == 0 { 300_000 } else { 900 },
        )
    });
    let blocks: HashMap<u64, Vec<u8>> = sizes
        .map(|(index, size)| (index, vec![index as u8; size as usize]))
        .collect();
    // Freed by another coroutine, perhaps on another thread.
    let hash_blocks = move || {
        compute_hash(
            blocks
                .into_iter()
                .map(|(index, block)| (index, block.last().copied()))
                .collect::<BTreeMap<_, _>>(),
        )
    };
    spawn(hash_blocks).join().unwrap()
}

/// The test that runs the soak checks that no line is torn.
fn print_line(seed: u64) -> u64 {
    struct SlowDisplay(u64);
    impl std::fmt::Display for SlowDisplay {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            black_box(burn_cpu(self.0));
            self.0.fmt(f)
        }
    }
    println!("{seed} {}", SlowDisplay(seed));
    seed
}

fn lock_mutex(seed: u64) -> u64 {
    static OWNER: Mutex<u64> = Mutex::new(0);
    let mut owner = OWNER.lock().unwrap();
    *owner = seed;
    thread::sleep(Duration::from_micros(seed % 3 * 50));
    burn_cpu(seed) ^ *black_box(&*owner)
}

fn lock_rwlock(seed: u64) -> u64 {
    static PAIR: RwLock<(u64, u64)> = RwLock::new((0, 0));
    if seed.is_multiple_of(3) {
        let mut pair = PAIR.write().unwrap();
        pair.0 = black_box(seed);
        black_box((&mut *pair, burn_cpu(seed)));
        pair.1 = seed;
    }
    let pair = PAIR.read().unwrap();
    black_box(pair.0)
        .wrapping_add(burn_cpu(seed))
        .wrapping_sub(black_box(&*pair).1)
}

/// Alternates with a real thread.
fn wait_on_condvar(seed: u64) -> u64 {
    let (state, changed) = (Mutex::new((0, seed)), Condvar::new());
    let run_steps = |parity: u64| {
        for step in (parity..20).step_by(2) {
            let mut state = changed
                .wait_while(state.lock().unwrap(), |state| state.0 != step)
                .unwrap();
            *state = (step + 1, compute_hash((state.1, parity)));
            changed.notify_one();
        }
    };
    thread::scope(|threads| {
        threads.spawn(|| run_steps(0));
        run_steps(1);
    });
    state.into_inner().unwrap().1
}

fn use_channel(seed: u64) -> u64 {
    let (sender, receiver) = mpsc::sync_channel(seed as usize % 3);
    scope(|scope| {
        for producer in 0..4 {
            let sender = sender.clone();
            scope.spawn(move || {
                (0..30).for_each(|item| sender.send(compute_hash((seed, producer, item))).unwrap())
            });
        }
        drop(sender);
        receiver.iter().fold(0, u64::wrapping_add)
    })
}

fn use_thread_local(seed: u64) -> u64 {
    thread_local!(static SCRATCH: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) });
    let initial_thread_id = thread::current().id();
    SCRATCH.with_borrow_mut(|scratch| {
        scratch.clear();
        scratch.push(burn_cpu(seed));
        thread::sleep(Duration::from_micros(100));
        scratch.push(burn_cpu(!seed));
        compute_hash((&scratch, initial_thread_id == thread::current().id()))
    })
}

fn catch_panic(seed: u64) -> u64 {
    struct UnwindObserver<'a>(&'a Mutex<u64>);
    impl Drop for UnwindObserver<'_> {
        fn drop(&mut self) {
            let value = self.0.lock().map_or(0, |value| *value);
            *self.0.lock().unwrap() = burn_cpu(value) + u64::from(thread::panicking());
        }
    }
    let value = Mutex::new(seed);
    let caught = panic::catch_unwind(|| {
        let _observers = [UnwindObserver(&value), UnwindObserver(&value)];
        panic::resume_unwind(Box::new(seed))
    });
    compute_hash((
        caught.unwrap_err().downcast_ref::<u64>(),
        *value.lock().unwrap(),
        thread::panicking(),
    ))
}

#[inline(never)]
fn capture_backtrace(seed: u64) -> u64 {
    compute_hash((
        seed,
        Backtrace::force_capture()
            .to_string()
            .contains("workloads::capture_backtrace"),
    ))
}

fn compute_vectors(seed: u64) -> u64 {
    #[inline(always)]
    fn iterate(seed: u64) -> [f64; 32] {
        let start = array::from_fn(|lane| (seed % 1000 + lane as u64) as f64);
        let rounds = if cfg!(debug_assertions) { 500 } else { 100_000 };
        (0..rounds).fold(start, |lanes: [f64; 32], _| {
            lanes.map(|lane| lane * 0.999_999 + 0.25)
        })
    }
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn iterate_with_avx2(seed: u64) -> [f64; 32] {
            iterate(seed)
        }
        // SAFETY: AVX2 is supported.
        return compute_hash(unsafe { iterate_with_avx2(seed) }.map(f64::to_bits));
    }
    compute_hash(iterate(seed).map(f64::to_bits))
}

fn copy_memory(seed: u64) -> u64 {
    let mut bytes = seed.to_le_bytes().repeat(1 << 17);
    for offset in 1..20 {
        bytes.copy_within(offset.., 0);
    }
    compute_hash(Vec::from_iter(bytes.iter().step_by(4099)))
}

fn call_static_c(seed: u64) -> u64 {
    unsafe extern "C" {
        safe fn run_c_workload(seed: u64) -> u64;
    }
    run_c_workload(seed)
}

/// libm, opened and closed each time.
fn call_shared_c(seed: u64) -> u64 {
    // SAFETY: `cbrt` has this type, and is not used after the close.
    unsafe {
        let library = libc::dlopen(c"libm.so.6".as_ptr(), libc::RTLD_NOW);
        let cbrt: extern "C" fn(f64) -> f64 =
            std::mem::transmute(libc::dlsym(library, c"cbrt".as_ptr()));
        let value = (0..20_000).fold(seed as f64, |value, round| cbrt(value + f64::from(round)));
        libc::dlclose(library);
        value.to_bits()
    }
}

/// Waits for other coroutines in a callback from the loader, while `call_shared_c` loads and unloads.
fn wait_in_loader_callback(mut seed: u64) -> u64 {
    unsafe extern "C" fn visit_object(
        _: *mut libc::dl_phdr_info,
        _: usize,
        seed: *mut c_void,
    ) -> i32 {
        // SAFETY: it is the seed passed below.
        unsafe { *seed.cast::<u64>() = lock_mutex(*seed.cast()) };
        1
    }
    // SAFETY: `visit_object` takes a `u64`.
    unsafe { libc::dl_iterate_phdr(Some(visit_object), ptr::from_mut(&mut seed).cast()) };
    seed
}

/// Blocks in an unhooked system call, then computes with preemption disabled.
fn make_raw_syscall(seed: u64) -> u64 {
    let mut remaining = sys::to_timespec(Duration::from_micros(seed % 4 * 700));
    // SAFETY: the kernel reads the time, and writes the remainder.
    while unsafe { sys::syscall(libc::SYS_nanosleep, [&raw mut remaining as usize; 2]) }.is_err() {}
    let _guard = hold_preemption();
    (0..seed % 12).fold(seed, |value, _| burn_cpu(value))
}

fn echo_over_socket(seed: u64) -> u64 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut client =
        TcpStream::connect(("localhost", listener.local_addr().unwrap().port())).unwrap();
    let (server, _) = listener.accept().unwrap();
    let (sent, mut received) = (
        seed.to_le_bytes().repeat(1 + seed as usize % 20_000),
        Vec::new(),
    );
    let mut writer = client.try_clone().unwrap();
    scope(|scope| {
        scope.spawn(move || std::io::copy(&mut &server, &mut &server).unwrap());
        scope.spawn(|| {
            writer
                .write_all(&sent)
                .and_then(|()| writer.shutdown(Shutdown::Write))
                .unwrap()
        });
        client.read_to_end(&mut received).unwrap();
    });
    u64::from(sent == received) + seed
}

fn run_nested_coroutine(seed: u64) -> u64 {
    Coroutine::new(move || burn_cpu(burn_cpu(seed)))
        .unwrap()
        .join()
        .unwrap()
}
