//! Child processes get the limit on open files that the server started with, and nothing else about
//! starting them changes.
#![cfg(native)]

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tambour::{Router, Server, routing};
use tambour_services::run_on_both_backends;

use crate::support::TestServer;

fn set_soft_limit(limit: u64) {
    let current = Some(limit);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current,
            ..getrlimit(Resource::Nofile)
        },
    )
    .unwrap();
}

fn create_shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]);
    command
}

/// Through `posix_spawnp`, and through `fork` and `execvp`, which `pre_exec` forces.
fn read_child_limits() -> String {
    let mut forked = create_shell("ulimit -n");
    // SAFETY: the closure does nothing.
    unsafe { forked.pre_exec(|| Ok(())) };
    let outputs =
        [create_shell("ulimit -n"), forked].map(|mut command| command.output().unwrap().stdout);
    String::from_utf8(outputs.concat()).unwrap()
}

#[test]
fn a_child_gets_the_original_open_file_limit() {
    run_on_both_backends(|| {
        set_soft_limit(200);
        let server = TestServer::start(Router::new().route("/", routing::get(read_child_limits)));
        let _above_the_limit: Vec<_> = (0..300).map(|_| File::open("/dev/null").unwrap()).collect();
        for _ in 0..20 {
            assert_eq!(server.get("/").expect_ok(), "200\n200\n");
        }
        assert_eq!(
            Command::new("/absent").exec().kind(),
            io::ErrorKind::NotFound
        );
        let own_limit = getrlimit(Resource::Nofile);
        assert_eq!(own_limit.current, own_limit.maximum);

        set_soft_limit(500);
        assert_eq!(
            read_child_limits(),
            "500\n500\n",
            "the application's own choice"
        );
    });
}

fn run_sample_commands(directory: &Path) -> Vec<String> {
    let describe_process = "pwd; echo $A; cat; ls /proc/self/fd; echo error >&2; \
        read -r pid _ _ _ group _ < /proc/$$/stat; echo $((pid == group)); exit 3";
    let mut commands = vec![
        create_shell(describe_process),
        create_shell(describe_process),
    ];
    commands[1]
        .current_dir(directory)
        .env("A", "b")
        .process_group(0)
        .stdin(File::open(directory.join("no-format")).unwrap());
    commands.push(Command::new("grep"));
    commands[2].args(["-E", "^Sig(Blk|Ign)", "/proc/self/status"]);
    commands.push(create_shell("true"));
    commands[3].current_dir("/absent");
    commands.extend(["absent-program", "", "/etc/passwd/x", "/etc"].map(Command::new));
    commands.extend(["not-executable", "no-format"].map(|name| Command::new(directory.join(name))));
    let run = |mut command: Command| format!("{:?}", command.stderr(Stdio::piped()).output());
    commands.into_iter().map(run).collect()
}

#[test]
fn commands_give_the_same_results_as_before_the_limit_was_raised() {
    run_on_both_backends(|| {
        let directory = tempfile::tempdir().unwrap();
        for (name, mode) in [("not-executable", 0o644), ("no-format", 0o755)] {
            let path = directory.path().join(name);
            fs::write(&path, "text\n").unwrap();
            fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
        }
        set_soft_limit(200);
        let expected = run_sample_commands(directory.path());
        drop(Server::bind("127.0.0.1:0").unwrap());
        assert_eq!(run_sample_commands(directory.path()), expected);
        let task = tambour::spawn(move || run_sample_commands(directory.path()));
        assert_eq!(task.join().unwrap(), expected);
        // SAFETY: no memory is passed.
        let status = unsafe { libc::waitpid(-1, std::ptr::null_mut(), libc::WNOHANG) };
        assert_eq!(status, -1, "a zombie is left");
    });
}
