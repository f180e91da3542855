use barswap_core::config::{Config, DEFAULT_CONFIG};
use barswap_core::machine::Device;

use super::*;

const K80: &str = "[[card]]\nid = '10de:102d'\n";
const M40: &str = "[[card]]\nid = '10de:17fd'\nbig_bar = '32G'\n";

fn rig(machine: &str, cards: &str) -> Rig {
    let text = format!(
        "address_bits = 36\n{}\n{cards}",
        machine.replace("; ", "\n")
    );
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let boards = Config::default().board_table();
    let report = barswap_core::rig::Rig::describe(file.path(), &boards)
        .unwrap()
        .report;
    Rig {
        report,
        lockdown: Lockdown::Off,
    }
}

fn chosen(rig: &Rig, config: &str) -> Choice {
    chosen_with(rig, config, Shrink::KnownBoards)
}

fn chosen_with(rig: &Rig, config: &str, shrink: Shrink) -> Choice {
    let choice = choose(rig, config, None, shrink).unwrap().unwrap();
    let again = choose(rig, &choice.config_text, None, Shrink::KnownBoards)
        .unwrap()
        .unwrap();
    assert_eq!(again.config_text, choice.config_text);
    assert_each_new_key_has_its_reason_and_risk(config, &choice.config_text);
    choice
}

fn assert_each_new_key_has_its_reason_and_risk(before: &str, after: &str) {
    let reasons = super::super::reasons::of(DEFAULT_CONFIG, before, after).unwrap();
    let [old, new] = [before, after].map(|text| text.parse::<toml_edit::DocumentMut>().unwrap());
    for (key, _) in new.iter().filter(|(key, _)| !old.contains_key(key)) {
        let explains = |reason: &String| reason.starts_with(key) && reason.contains("Risk: ");
        assert!(reasons.iter().any(explains), "{key}: {reasons:?}");
    }
}

fn error(rig: &Rig, config: &str, resident: Option<bool>) -> String {
    choose(rig, config, resident, Shrink::Nothing)
        .err()
        .unwrap()
        .to_string()
}

#[test]
fn cards_that_fit_are_resident_and_undeclared_space_is_used_only_if_it_helps() {
    let driver = "driver = \"nvidia\"\n";
    let undeclared = "allow_undeclared_space = true\n";
    let k80x8 = format!("{K80}count = 8");
    let mixed = format!("{K80}[[card]]\nid = '1002:66a1'\nbig_bar = '16G'");
    let boards = "\n[[board]]\nid = \"1002:66a1\"\n\
         driver = \"amdgpu\"\n\n[[board]]\n\
         id = \"10de:102d\"\ndriver = \"nvidia\"\n";
    for (machine, cards, config) in [
        (
            "ram = '16G'; high_window = false",
            M40,
            format!("{driver}{undeclared}resident = true\n"),
        ),
        ("ram = '8G'", K80, format!("{driver}resident = true\n")),
        (
            "ram = '8G'; high_window = false",
            &k80x8,
            format!("{driver}{undeclared}"),
        ),
        ("ram = '8G'", &mixed, format!("resident = true\n{boards}")),
    ] {
        let text = chosen(&rig(machine, cards), "shrink = false\n").config_text;
        assert_eq!(text, format!("shrink = false\n{config}"), "{cards}");
    }
    assert!(
        choose(
            &rig("ram = '8G'", "[[card]]\nid = '10de:15f7'\nplaced = true"),
            "",
            None,
            Shrink::KnownBoards
        )
        .unwrap()
        .is_none()
    );
}

#[test]
fn what_the_user_wrote_stands_even_where_it_is_in_the_way() {
    let one = rig("ram = '8G'; high_window = false", M40);
    let own = "# mine\nresident = false\n\n[[board]]\n\
         id = '10de:17fd' # in the attic\n\
         driver = 'nouveau'\n";
    let added = own.replace("false\n", "false\nallow_undeclared_space = true\n");
    assert_eq!(chosen(&one, own).config_text, added);
    assert!(
        error(&one, "allow_undeclared_space = false", None)
            .contains("allow_undeclared_space = true")
    );
}

#[test]
fn too_many_resident_dies_are_refused_with_those_that_would_fit() {
    let message = error(
        &rig("ram = '8G'", &format!("{K80}count = 2")),
        "",
        Some(true),
    );
    assert!(
        message.contains("`resident = [0, 1, 2]` would") && message.contains("--leased"),
        "{message}"
    );
    assert!(error(&rig("ram = '32G'", M40), "", None).contains("take out RAM"));
}

#[test]
fn k80s_are_shrunk_and_need_the_module_only_where_firmware_declares_no_room() {
    let shrunk = "driver = \"nvidia\"\nshrink = true\n";
    let k80x8 = format!("{K80}count = 8");
    let undeclared = "allow_undeclared_space = true\n";
    for (machine, cards, more, needs_module) in [
        ("ram = '8G'", &k80x8[..], "", false),
        (
            "ram = '8G'; high_window = '16G'; low_window = '363M'",
            &k80x8,
            "",
            false,
        ),
        ("ram = '8G'; high_window = false", &k80x8, undeclared, true),
        ("ram = '8G'; high_window = false", K80, "", false),
        // The kernel rounds its windows up, and barswap does not.
        (
            "ram = '8G'; high_window = false; low_window = '800M'",
            K80,
            "",
            true,
        ),
    ] {
        let choice = chosen(&rig(machine, cards), "");
        assert_eq!(
            choice.config_text,
            format!("{shrunk}{more}resident = true\n"),
            "{machine}"
        );
        assert_eq!(choice.needs_module(), needs_module, "{machine}");
        assert!(
            choice.shrinks_nvidia() && !choice.has_leased_dies(),
            "{machine}"
        );
    }
}

#[test]
fn no_shrink_is_remembered_and_takes_back_a_try() {
    let rig = rig("ram = '8G'", &format!("{M40}{K80}count = 8"));
    let tried = chosen_with(&rig, "resident = false\n", Shrink::EveryBoard);
    assert_eq!(tried.shrunk_dies().count(), 17);
    assert!(
        tried
            .config_text
            .ends_with("[[board]]\nid = \"10de:17fd\"\nshrink = true\n")
    );
    assert!(
        tried
            .notes
            .iter()
            .any(|note| note.contains("nobody has") && note.contains("M40"))
    );

    assert_eq!(chosen(&rig, "").shrunk_dies().count(), 16);
    for config in ["", &tried.config_text] {
        assert_eq!(
            chosen_with(&rig, config, Shrink::Nothing)
                .shrunk_dies()
                .count(),
            0
        );
    }
}

#[test]
fn resizable_bars_are_shrunk_only_if_they_do_not_fit_as_they_are() {
    for (count, shrunk) in [(1, 0), (3, 3)] {
        let choice = chosen(
            &rig(
                "ram = '8G'",
                &format!("{M40}resizable = true\ncount = {count}"),
            ),
            "",
        );
        assert_eq!(choice.shrunk_dies().count(), shrunk);
        assert_eq!(choice.layout.resident_dies().count(), count);
    }
}

#[test]
fn an_unlisted_gpu_joins_the_table() {
    let mut rig = rig("ram = '8G'", M40);
    rig.report.machine.devices.last_mut().unwrap().id = "10de:2204".parse().unwrap();
    let choice = chosen(&rig, "");
    assert!(
        choice
            .config_text
            .ends_with("[[board]]\nid = \"10de:2204\"\n")
    );
    assert_eq!(choice.layout.residents().len(), 1);
}

#[test]
fn an_iommu_or_lockdown_brings_its_kernel_argument_where_firmware_declares_no_window() {
    for (high_window, lockdown, arguments) in [
        (true, Lockdown::Off, &[][..]),
        (false, Lockdown::Off, &["iommu=pt"]),
        (false, Lockdown::WithModule, &["iommu=pt"]),
        (true, Lockdown::WithoutModule, &[]),
        (false, Lockdown::WithoutModule, &["pci=nocrs"]),
    ] {
        let mut rig = rig(&format!("ram = '8G'; high_window = {high_window}"), K80);
        rig.lockdown = lockdown;
        rig.report.facts.iommu = Some(true);
        let choice = chosen(&rig, "shrink = false");
        assert_eq!(choice.kernel_arguments, arguments);
        assert_eq!(
            !choice.layout.abilities().chooses_slots,
            lockdown == Lockdown::WithoutModule
        );
    }
}

#[test]
fn secure_boot_costs_no_die_but_always_takes_the_module() {
    let plain = rig("ram = '8G'", &format!("{K80}count = 8"));
    let config = chosen(&plain, "").config_text;
    let choice = chosen(
        &Rig {
            lockdown: Lockdown::WithModule,
            ..plain
        },
        "",
    );
    assert!(choice.config_text == config && choice.needs_module());
}

#[test]
fn the_rescan_backend_is_not_chosen_where_it_would_fail() {
    let realtek = format!("{K80}[[neighbour]]\nbar = '16K'\nhigh = true");
    for (machine, cards, words) in [
        ("ram = '16G'", K80, "needs a root window of 48 GiB"),
        (
            "ram = '16G'; high_window = false",
            M40,
            "needs a root window of 48 GiB",
        ),
        ("ram = '8G'", &realtek, "would cut off"),
    ] {
        let rig = Rig {
            lockdown: Lockdown::WithoutModule,
            ..rig(machine, cards)
        };
        let message = error(&rig, "", None);
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn a_host_that_is_not_known_to_forward_gets_its_own_remedy_and_no_undeclared_space() {
    for (id, words) in [
        ("1022:1601", "pci=big_root_window"),
        ("1022:1450", "Above 4G Decoding"),
        ("8086:2f00", "MMIO High"),
        ("8086:0100", "probably forwards"),
    ] {
        let on_this_host = |high_window: &str, cards: &str| {
            let mut rig = rig(&format!("ram = '8G'; high_window = {high_window}"), cards);
            // The simulator has a root port where a real machine has its host bridge.
            let host = Device::new("00:18.1".parse().unwrap(), id.parse().unwrap(), 0x06_0000);
            rig.report.machine.devices.push(host);
            rig.report
                .machine
                .devices
                .sort_by_key(|device| device.address);
            rig
        };
        for lockdown in [Lockdown::Off, Lockdown::WithoutModule] {
            let message = error(
                &Rig {
                    lockdown,
                    ..on_this_host("false", M40)
                },
                "",
                None,
            );
            assert!(message.contains(words), "{message}");
        }
        let choice = chosen(&on_this_host("'24G'", K80), "shrink = false");
        assert!(
            !choice.config_text.contains("undeclared"),
            "{}",
            choice.config_text
        );
        assert!(
            choice.notes.iter().any(|note| note.contains(words)),
            "{:?}",
            choice.notes
        );
        let asked = chosen(&on_this_host("false", M40), "allow_undeclared_space = true");
        assert_eq!(asked.layout.residents().len(), 1);
    }
}
