//! Keeping a cgroup off other GPUs' nodes. Cgroup v2 takes that rule only as a BPF program.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use barswap_core::schedule::DeviceNode;
use nix::errno::Errno;

use crate::linux::syscalls::new_descriptor;

const MISC: u32 = 10;
const NVIDIA: u32 = 195;
const DRM: u32 = 226;
/// nvidia-modeset and nvidiactl, which every program needs.
const NVIDIA_CONTROL_MINORS: [u32; 2] = [254, 255];

/// For a major, or one minor of it. The first rule that matches decides, and the default allows.
struct Rule {
    major: u32,
    minor: Option<u32>,
    allow: bool,
}

/// Whole majors are shut, so that nodes which appear later are too. Misc devices share theirs.
fn rules(own: &[DeviceNode], known: &[DeviceNode]) -> Vec<Rule> {
    let allowed = own.iter().map(|node| (node.major, node.minor));
    let allowed = allowed.chain(NVIDIA_CONTROL_MINORS.map(|minor| (NVIDIA, minor)));
    let shut = known.iter().map(|node| (node.major, (node.major == MISC).then_some(node.minor)));
    let shut: BTreeSet<_> = shut.chain([(NVIDIA, None), (DRM, None)]).collect();
    (allowed.map(|(major, minor)| Rule { major, minor: Some(minor), allow: true }))
        .chain(shut.into_iter().map(|(major, minor)| Rule { major, minor, allow: false }))
        .collect()
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Instruction {
    opcode: u8,
    /// The source register in the high half, and the destination in the low.
    registers: u8,
    offset: i16,
    value: u32,
}

fn compile(rules: &[Rule]) -> Vec<Instruction> {
    const CHARACTER_DEVICE: u32 = 2;
    const MAKING: u32 = 1;
    let (kind, major, minor) = (2, 3, 4);
    let new = |opcode, registers, offset, value| Instruction { opcode, registers, offset, value };
    // Register 1 points at the request: three words, for the kind, the major and the minor.
    let load = |register: u8, offset| new(0x61, 1 << 4 | register, offset, 0);
    let mask = |register, bits| new(0x57, register, 0, bits);
    let skip_if = |register, value, count| new(0x15, register, count, value);
    let skip_unless = |register, value, count| new(0x55, register, count, value);
    let answer = |allow: bool| [new(0xb7, 0, 0, allow.into()), new(0x95, 0, 0, 0)];

    let mut program = vec![load(kind, 0), load(major, 4), load(minor, 8)];
    // A privileged container has a copy of every node made, and would not start without.
    program.push(skip_if(kind, MAKING << 16 | CHARACTER_DEVICE, 2));
    program.extend([mask(kind, 0xffff), skip_if(kind, CHARACTER_DEVICE, 2)]);
    program.extend(answer(true));
    for rule in rules {
        program.push(skip_unless(major, rule.major, 2 + i16::from(rule.minor.is_some())));
        program.extend(rule.minor.map(|number| skip_unless(minor, number, 2)));
        program.extend(answer(rule.allow));
    }
    program.extend(answer(true));
    program
}

/// Replaces barswap's program on the cgroup in one step. Those below it may have their own too.
pub fn attach(cgroup: &File, own: &[DeviceNode], known: &[DeviceNode]) -> io::Result<()> {
    // From linux/bpf.h, with the start of each command's part of `union bpf_attr`.
    const PROG_LOAD: libc::c_long = 5;
    const PROG_ATTACH: libc::c_long = 8;
    const PROG_GET_FD_BY_ID: libc::c_long = 13;
    const PROG_QUERY: libc::c_long = 16;
    const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
    const ATTACH_CGROUP_DEVICE: i32 = 6;
    const ALLOW_MULTI: i32 = 2;
    const REPLACE: i32 = 4;
    #[repr(C)]
    struct Load {
        kind: u32,
        length: u32,
        instructions: *const Instruction,
        license: *const libc::c_char,
    }
    #[repr(C)]
    struct Query {
        subject: [i32; 3],
        flags: i32,
        ids: *mut u32,
        count: u32,
        /// Newer kernels write further fields, whatever size they are given.
        rest: [u32; 9],
    }

    let code = compile(&rules(own, known));
    let length = code.len().try_into().map_err(io::Error::other)?;
    let (instructions, license) = (code.as_ptr(), c"Dual MIT/GPL".as_ptr());
    let load = Load { kind: PROG_TYPE_CGROUP_DEVICE, length, instructions, license };
    // SAFETY: the kernel only reads `load` and what it points at, all of which outlives the call.
    // The result is a new descriptor.
    let program = unsafe {
        new_descriptor(libc::syscall(libc::SYS_bpf, PROG_LOAD, &load, size_of_val(&load)))?
    };

    // barswap's came first, since it was there before any process.
    let mut ids = [0; 64];
    let subject = [cgroup.as_raw_fd(), ATTACH_CGROUP_DEVICE, 0];
    let mut query = Query { subject, flags: 0, ids: ids.as_mut_ptr(), count: 64, rest: [0; 9] };
    // SAFETY: the kernel writes only within `query`, and at most `count` ids.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_bpf, PROG_QUERY, &raw mut query, size_of::<Query>())
    })?;
    // SAFETY: the kernel only reads the one integer. The result is a new descriptor.
    let open = |id: &u32| unsafe {
        new_descriptor(libc::syscall(libc::SYS_bpf, PROG_GET_FD_BY_ID, id, 4usize))
    };
    let old = (query.count > 0 && query.flags == ALLOW_MULTI).then(|| open(&ids[0])).transpose()?;
    let (flags, replaced) = match &old {
        Some(old) => (ALLOW_MULTI | REPLACE, old.as_raw_fd()),
        // The first release attached with no flags, and those cannot change.
        None if query.count > 0 => (query.flags, 0),
        None => (ALLOW_MULTI, 0),
    };

    let attach = [cgroup.as_raw_fd(), program.as_raw_fd(), ATTACH_CGROUP_DEVICE, flags, replaced];
    // SAFETY: the kernel only reads the five integers.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_bpf, PROG_ATTACH, &attach, size_of_val(&attach))
    })?;
    Ok(())
}
