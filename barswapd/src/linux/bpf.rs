//! Programs that say who may open a device. Cgroup v2 takes such a rule only as BPF.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;

use super::syscalls::new_descriptor;

pub const NVIDIA_MAJOR: u32 = 195;
pub const DRM_MAJOR: u32 = 226;
/// nvidia-modeset and nvidiactl, which every program needs.
pub const NVIDIA_CONTROL_MINORS: [u32; 2] = [254, 255];

// These numbers are those of linux/bpf.h.
const PROG_LOAD: libc::c_long = 5;
const PROG_ATTACH: libc::c_long = 8;
const PROG_DETACH: libc::c_long = 9;
const PROG_GET_FD_BY_ID: libc::c_long = 13;
const OBJ_GET_INFO_BY_FD: libc::c_long = 15;
const PROG_QUERY: libc::c_long = 16;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_CGROUP_DEVICE: i32 = 6;
const ALLOW_MULTI: i32 = 2;
const REPLACE: i32 = 4;
const QUERY_EFFECTIVE: i32 = 1;
const GET_CURRENT_UID_GID: u32 = 15;
const GET_CURRENT_ANCESTOR_CGROUP_ID: u32 = 123;

const NAME: [u8; 16] = *b"barswap\0\0\0\0\0\0\0\0\0";

/// The first rule that matches a character device decides. With none, it may be opened.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub major: u32,
    /// The minor that it applies to, or `None` for all.
    pub minor: Option<u32>,
    pub allowed: Vec<Who>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Who {
    Anyone,
    User(u32),
    /// The processes in or below a cgroup. It takes Linux 6.1.
    Cgroup {
        depth: u32,
        id: u64,
    },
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
    // A call gives its result in register 0, and keeps those from 6 on.
    let result = 0;
    let argument = 1;
    let kind = 6;
    let major = 7;
    let minor = 8;
    let new = |opcode, registers, offset, value| Instruction {
        opcode,
        registers,
        offset,
        value,
    };
    // Register 1 points at the request: three words, for the kind, the major and the minor.
    let load = |register: u8, offset| new(0x61, 1 << 4 | register, offset, 0);
    let set = |register, value| new(0xb7, register, 0, value);
    let call = |helper| new(0x85, 0, 0, helper);
    // These two compare the low 32 bits.
    let skip_if = |register, value, count| new(0x16, register, count, value);
    let skip_unless = |register, value, count| new(0x56, register, count, value);
    let answer = |allow: bool| [set(result, allow.into()), new(0x95, 0, 0, 0)];
    let allow = |who: &Who| {
        let mut code = match *who {
            Who::Anyone => Vec::new(),
            Who::User(uid) => vec![call(GET_CURRENT_UID_GID), skip_unless(result, uid, 2)],
            Who::Cgroup { depth, id } => {
                let [low, high] = [id, id >> 32].map(|half| (half & 0xffff_ffff).try_into());
                vec![
                    set(argument, depth),
                    call(GET_CURRENT_ANCESTOR_CGROUP_ID),
                    skip_unless(result, low.unwrap_or_default(), 4),
                    new(0x77, result, 0, 32),
                    skip_unless(result, high.unwrap_or_default(), 2),
                ]
            }
        };
        code.extend(answer(true));
        code
    };

    let mut program = vec![load(kind, 0), load(major, 4), load(minor, 8)];
    // A privileged container has a copy of every node made, and would not start without.
    program.push(skip_if(kind, MAKING << 16 | CHARACTER_DEVICE, 2));
    program.extend([
        new(0x57, kind, 0, 0xffff),
        skip_if(kind, CHARACTER_DEVICE, 2),
    ]);
    program.extend(answer(true));
    for rule in rules {
        let mut body: Vec<_> = rule.allowed.iter().flat_map(allow).collect();
        // The kernel refuses a program with code that cannot be reached.
        if !rule.allowed.contains(&Who::Anyone) {
            body.extend(answer(false));
        }
        let length = i16::try_from(body.len()).expect("a rule allows a few at most");
        program.push(skip_unless(
            major,
            rule.major,
            length + i16::from(rule.minor.is_some()),
        ));
        program.extend(rule.minor.map(|number| skip_unless(minor, number, length)));
        program.extend(body);
    }
    program.extend(answer(true));
    program
}

fn load(rules: &[Rule]) -> io::Result<OwnedFd> {
    #[repr(C)]
    struct Load {
        kind: u32,
        length: u32,
        instructions: *const Instruction,
        license: *const libc::c_char,
        unused: [u32; 6],
        name: [u8; 16],
    }
    let code = compile(rules);
    let load = Load {
        kind: PROG_TYPE_CGROUP_DEVICE,
        length: code.len().try_into().map_err(io::Error::other)?,
        instructions: code.as_ptr(),
        license: c"Dual MIT/GPL".as_ptr(),
        unused: [0; 6],
        name: NAME,
    };
    // SAFETY: the kernel only reads `load` and what it points at, all of which outlives the call.
    // The result is a new descriptor.
    Ok(unsafe {
        new_descriptor(libc::syscall(
            libc::SYS_bpf,
            PROG_LOAD,
            &load,
            size_of_val(&load),
        ))
    }?)
}

/// Returns the programs on a cgroup, in the order in which they were attached.
pub fn attached(cgroup: &File) -> io::Result<Vec<OwnedFd>> {
    query(cgroup, 0)?.into_iter().map(open).collect()
}

/// Returns the ids of all the programs that a cgroup's processes must pass, its ancestors' too.
pub fn in_effect(cgroup: &File) -> io::Result<Vec<u32>> {
    query(cgroup, QUERY_EFFECTIVE)
}

fn query(cgroup: &File, flags: i32) -> io::Result<Vec<u32>> {
    #[repr(C)]
    struct Query {
        subject: [i32; 4],
        ids: *mut u32,
        count: u32,
        /// Newer kernels write further fields, whatever size they are given.
        rest: [u32; 9],
    }
    let mut ids = [0; 64];
    let subject = [cgroup.as_raw_fd(), ATTACH_CGROUP_DEVICE, flags, 0];
    let mut query = Query {
        subject,
        ids: ids.as_mut_ptr(),
        count: 64,
        rest: [0; 9],
    };
    // SAFETY: the kernel writes only within `query`, and at most `count` ids.
    Errno::result(unsafe {
        libc::syscall(
            libc::SYS_bpf,
            PROG_QUERY,
            &raw mut query,
            size_of::<Query>(),
        )
    })?;
    Ok(ids.into_iter().take(query.count as usize).collect())
}

/// Opens the program that has this id.
pub fn open(id: u32) -> io::Result<OwnedFd> {
    // SAFETY: the kernel only reads the one integer. The result is a new descriptor.
    Ok(unsafe { new_descriptor(libc::syscall(libc::SYS_bpf, PROG_GET_FD_BY_ID, &id, 4usize)) }?)
}

/// Whether barswap made a program.
pub fn is_ours(program: &OwnedFd) -> io::Result<bool> {
    #[repr(C)]
    struct Request {
        program: i32,
        length: u32,
        info: *mut Info,
    }
    #[repr(C)]
    struct Info {
        unused: [u64; 8],
        name: [u8; 16],
    }
    let mut info = Info {
        unused: [0; 8],
        name: [0; 16],
    };
    let mut request = Request {
        program: program.as_raw_fd(),
        length: 80,
        info: &raw mut info,
    };
    // SAFETY: the kernel writes only the length in `request`, and the 80 bytes of `info`. Each
    // pointer and count in that is zero, so it follows none.
    Errno::result(unsafe {
        libc::syscall(
            libc::SYS_bpf,
            OBJ_GET_INFO_BY_FD,
            &raw mut request,
            size_of::<Request>(),
        )
    })?;
    Ok(info.name == NAME)
}

/// Puts `rules` in the place of `old` in one step. They last until they are replaced, whatever
/// becomes of this process, and cgroups below can only add to them.
pub fn replace(cgroup: &File, old: Option<&OwnedFd>, rules: &[Rule]) -> io::Result<()> {
    let new = (!rules.is_empty()).then(|| load(rules)).transpose()?;
    exchange(cgroup, old, new.as_ref())
}

/// Attaches a program after those that a cgroup has.
pub fn add(cgroup: &File, program: &OwnedFd) -> io::Result<()> {
    exchange(cgroup, None, Some(program))
}

fn exchange(cgroup: &File, old: Option<&OwnedFd>, new: Option<&OwnedFd>) -> io::Result<()> {
    let (command, program, flags, replaced) = match (new, old) {
        (Some(new), Some(old)) => (PROG_ATTACH, new, ALLOW_MULTI | REPLACE, old.as_raw_fd()),
        (Some(new), None) => (PROG_ATTACH, new, ALLOW_MULTI, 0),
        (None, Some(old)) => (PROG_DETACH, old, 0, 0),
        (None, None) => return Ok(()),
    };
    let change = [
        cgroup.as_raw_fd(),
        program.as_raw_fd(),
        ATTACH_CGROUP_DEVICE,
        flags,
        replaced,
    ];
    // SAFETY: the kernel only reads the five integers.
    Errno::result(unsafe { libc::syscall(libc::SYS_bpf, command, &change, size_of_val(&change)) })?;
    Ok(())
}
