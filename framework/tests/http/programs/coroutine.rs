{
use tambour::coroutine::{Coroutine, State};
let mut spinner = Coroutine::new(|| loop { std::hint::spin_loop() })?;
assert!(matches!(spinner.resume(), State::Suspended { .. }));
}
