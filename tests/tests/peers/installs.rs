//! Each way of installing barswap gives programs that work outside the checkout.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use barswap_tests::host::{repository_file, stdout_of, tool};
use barswap_tests::package;
use barswap_tests::sim::daemon::Daemon;

fn assert_programs_work(barswap: &Path, barswapd: &Path) {
    let dir = tempfile::tempdir().unwrap();
    let command = |program: &Path, args: &str| {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("BARSWAP_SOCKET", "socket")
            .current_dir(&dir)
            .args(args.split(' '));
        command
    };
    let demo = stdout_of(&mut command(barswap, "demo"));
    assert!(demo.contains("16 dies"), "{demo}");

    let paste = repository_file("barswap-doctor/tests/pastes/amdgpu-probe.txt");
    let diagnosis = stdout_of(command(barswap, "doctor --config /dev/null --from").arg(paste));
    assert!(diagnosis.contains("BAR"), "{diagnosis}");
    let plan = "plan --size 5GB --layers 32 --rig k80x8 --config /dev/null";
    let plan = stdout_of(&mut command(barswap, plan));
    assert!(plan.starts_with("It runs on 1 die."), "{plan}");

    let mut start = command(barswapd, "--sim k80x8 --state-dir state --config /dev/null");
    let daemon = Daemon::spawn(&mut start, dir.path().join("log"));
    let grant = stdout_of(&mut command(barswap, "reserve --card 3 --json"));
    let grant: serde_json::Value = serde_json::from_str(&grant).unwrap();
    assert_eq!(grant["dies"][0]["index"], 6);
    daemon.stop();
}

#[test]
fn the_package_has_programs_manuals_and_completions_that_work() {
    let root = tempfile::tempdir().unwrap();
    package::unpack(root.path());
    let usr = root.path().join("usr");
    assert_programs_work(&usr.join("bin/barswap"), &usr.join("sbin/barswapd"));

    let share = usr.join("share");
    let pages = [
        ("barswap", "barswap-reserve(1)"),
        ("barswap-reserve", "--card"),
        ("barswapd", "--dry-run"),
        ("barswap.toml", "allow_undeclared_space"),
    ];
    for (page, word) in pages {
        let mut man = Command::new(tool("man"));
        let text = stdout_of(man.env_clear().arg("-M").arg(share.join("man")).arg(page));
        assert!(text.contains(word), "{text}");
    }

    let shell = |name: &str, script: &str| {
        let mut shell = Command::new(tool(name));
        stdout_of(
            shell
                .env("HOME", root.path())
                .current_dir(&share)
                .args(["-c", script]),
        )
    };
    let bash = shell(
        "bash",
        ". bash-completion/completions/barswap; COMP_WORDS=(barswap ''); COMP_CWORD=1
        _barswap barswap '' barswap; echo ${COMPREPLY[@]}",
    );
    let fish = shell("fish", "source fish/*/barswap.fish; complete -C 'barswap '");
    let zsh = shell(
        "zsh",
        "cd zsh/*; zsh -n _barswapd && zsh -n _barswap && cat _barswap",
    );
    for offered in [bash, fish, zsh] {
        assert!(
            offered.contains("reserve") && !offered.contains("cuda-probe"),
            "{offered}"
        );
    }
}

/// Returns each crate that `cargo tree` lists with these options, and the features that it has.
fn crates_and_features(options: &str) -> BTreeSet<String> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .current_dir(repository_file(""))
        .args(["tree", "--locked"])
        .args(options.split(' '))
        .args(["--prefix=none", "--format={p} {f}"]);
    let tree = stdout_of(&mut cargo);
    let lines = tree.lines().map(|line| line.trim_end_matches(" (*)"));
    lines.map(str::to_owned).collect()
}

/// Cargo gives a crate every feature that a test's dependencies ask of it. A feature that a program
/// needs only at run time could then be missing from users' builds alone.
#[test]
fn the_tests_turn_on_no_feature_that_a_users_build_lacks() {
    let tested = crates_and_features("--workspace --edges=normal,dev");
    let shipped = crates_and_features("--workspace --exclude=barswap-tests --edges=normal");
    let mut differing = &shipped - &tested;
    // Its extra feature only adds a type, which the compiler would miss.
    differing.retain(|line| !line.starts_with("getrandom "));
    assert_eq!(differing, BTreeSet::new());
}

/// Commits the working tree, changes and all, into a repository of its own. The same files give the
/// same commit, which cargo need not build again.
const SNAPSHOT: &str = r#"rm -rf "$1" && git init -q --bare "$1"
export GIT_DIR=$1 GIT_WORK_TREE=. GIT_AUTHOR_DATE='@0 +0000' GIT_COMMITTER_DATE='@0 +0000'
git add --all && git -c user.name=test -c user.email= commit -qm snapshot"#;

#[test]
#[ignore = "slow: tests/run --full"]
fn cargo_installs_both_programs_from_a_git_url() {
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let repository = scratch.join("barswap.git");
    let mut sh = Command::new("sh");
    sh.env("GIT_CONFIG_GLOBAL", "/dev/null")
        .current_dir(repository_file(""));
    stdout_of(sh.args(["-ec", SNAPSHOT, "sh"]).arg(&repository));

    let root = tempfile::tempdir().unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args([
        "install",
        "--locked",
        "--git",
        &format!("file://{}", repository.display()),
    ]);
    cargo
        .args(["barswapd", "barswap-cli", "--root"])
        .arg(root.path());
    // To save time: reuse the debug build's dependencies, but leave its programs in place.
    cargo
        .env("CARGO_BUILD_BUILD_DIR", scratch.parent().unwrap())
        .env("CARGO_INCREMENTAL", "0");
    cargo
        .args(["--debug", "--target-dir"])
        .arg(scratch.join("installed"));
    for name in ["core", "plan"] {
        cargo.arg(format!(
            "--config=profile.dev.package.barswap-{name}.opt-level=0"
        ));
    }
    stdout_of(cargo.current_dir(&root));

    let bin = root.path().join("bin");
    assert_eq!(fs::read_dir(&bin).unwrap().count(), 2);
    assert_programs_work(&bin.join("barswap"), &bin.join("barswapd"));
}
