//! Every public item and method of the first release, by its path. Losing one breaks the build.

#![expect(unused_imports, reason = "they only have to resolve")]

use barswap_client::{
    Client as _, Copied as _, Die as _, DieIndex as _, Error as _, FaultKind as _, Lease as _,
    LeaseId as _, PinnedBuffer as _, Place as _, Request as _, Route as _, RouteKind as _,
    Session as _, Window as _, pinned_buffer as _,
};
use barswap_core::{
    CardIndex as _, ClientId as _, DieIndex as _, LeaseId as _, Range as _, SlotIndex as _,
    boards::{Board as _, Boards as _, MAX_DIES_PER_BOARD as _},
    bus::{Bus as _, BusError as _, measure_bars as _, read_headers as _, write_verified as _},
    capacity::Capacity as _,
    check::{Checked as _, Violation as _},
    config::{Backend as _, Config as _, DEFAULT_CONFIG as _, Quota as _},
    file::{FileError as _, MAX_FILE_BYTES as _, load as _, parse_toml as _},
    inventory::{Card as _, Die as _, Inventory as _},
    layout::{Hindrance as _, Layout as _, LayoutError as _, MIN_SLOT as _, Seat as _},
    live::{LiveError as _, System as _},
    machine::{
        Bar as _, Bridge as _, Device as _, FIXED_RANGES as _, Machine as _, RootWindow as _,
    },
    need::{Access as _, Need as _, Want as _},
    pci::{
        BarId as _, Header as _, Link as _, MemoryWindow as _, PciAddress as _, PciId as _,
        PrefetchWindow as _, Registers as _, RootBus as _,
        reg::{
            BAR_FLAGS as _, BAR_IO as _, BAR_PREFETCHABLE as _, BAR_WIDE as _, BAR0 as _,
            COMMAND as _, COMMAND_MEMORY as _, ID as _, MEMORY_WINDOW as _,
            PREFETCH_BASE_UPPER as _, PREFETCH_LIMIT_UPPER as _, PREFETCH_LOW as _, bar as _,
        },
    },
    peer::route as _,
    plan::{Effect as _, Plan as _, PlanError as _, Write as _},
    protocol::{
        Acquire as _, BUFFER_BYTES as _, DEFAULT_SOCKET as _, Description as _, Fault as _,
        FaultDetails as _, FaultKind as _, Grant as _, INTERFACE as _, INTERFACE_DESCRIPTION as _,
        LeasedDie as _, MAX_CALL_BYTES as _, MAX_GRANT_WINDOWS as _, NamedLease as _,
        OpenedWindow as _, Pair as _, Prefetch as _, Route as _, RouteKind as _, Transfer as _,
        Window as _,
    },
    report::{Facts as _, Missing as _, Report as _, ResizableBar as _},
    route::{are_parked as _, plan_all as _, plan_change as _, plan_restore as _},
    scheduler::{
        Action as _, DeviceNode as _, Holder as _, Lease as _, MAX_HINT as _, Patience as _,
        Recalls as _, Refusal as _, Request as _, Scheduler as _, Stage as _, Tenure as _,
        check_dies as _,
    },
    seating::Seating as _,
    sim::{
        AccessError as _, Description as _, Fabric as _, Figures as _, GpuFigures as _,
        Interconnect as _, Measured as _, Nic as _, NvLink as _, NvSwitch as _, Protocol as _,
        Rate as _, Rig as _, RigError as _, Seconds as _, SparseMemory as _,
    },
    size::{GIB as _, KIB as _, MIB as _, Size as _},
    snapshot::{
        MAX_DEPTH as _, MAX_DEVICES as _, MAX_SNAPSHOT_BYTES as _, SnapshotError as _,
        is_snapshot as _, parse as _, to_json as _,
    },
    status::{
        CardStatus as _, Counters as _, DieStatus as _, LeaseStatus as _, SlotStatus as _,
        Status as _, WaiterStatus as _,
    },
    text::{counted as _, joined as _, named as _, printable as _},
};
use barswap_doctor::{
    Gap as _,
    diagnosis::{
        Cause as _, Check as _, Diagnosis as _, MAX_GPUS as _, Region as _, Remedy as _,
        TooManyGpus as _, Verdict as _, diagnose as _,
    },
    gpus::{Gpu as _, GpuBar as _, gpus as _},
    parse::{
        MAX_FUNCTIONS as _, MAX_RANGES as _, MAX_REPORT_BYTES as _, ParseError as _, read as _,
        report as _,
    },
    topo::{
        Card as _, Die as _, Kind as _, MAX_DIES as _, Node as _, Relation as _, Topology as _,
        svg as _,
    },
};
use barswap_memory::{
    KeepFlag as _, Mapping as _, MemoryType as _, PinnedBuffer as _, Revoked as _, fence as _,
};
use barswap_plan::{
    Devices as _, Estimates as _, Launch as _, Plan as _, PlanError as _, Planner as _,
    Request as _,
    cost::{
        Estimate as _, Stage as _, TYPICAL_PROMPT as _, TYPICAL_REPLY as _, Workload as _,
        all_reduce as _, estimate as _, estimate_for_prompt as _, recommend as _,
    },
    gguf::{GgufError as _, Problem as _},
    llama_swap::{Entry as _, MAX_MODELS as _, SwapConfig as _, load as _},
    model::{
        Flaw as _, Footprint as _, MAX_CONTEXT as _, MAX_SEQUENCES as _, Memory as _, Model as _,
        ModelError as _, Work as _, known_architectures as _,
    },
    plan::{
        AtOnce as _, DiePlan as _, Instance as _, ModelSummary as _, Part as _, Plan as _,
        PlanError as _, advice as _,
    },
    request::{DEFAULT_CONTEXT as _, MAX_DIES as _, MAX_UBATCH as _, Request as _},
    rig::{Die as _, Gpu as _, MAX_DIES as _, Rig as _, RigError as _, Route as _, RouteKind as _},
    settings::{CacheType as _, Settings as _, SplitMode as _},
};

macro_rules! methods {
    ($($owner:ty: $($name:ident)+;)+) => {
        const _: fn() = || { $($(let _ = <$owner>::$name;)+)+ };
    };
}

methods! {
    barswap_core::boards::Board: new dies;
    barswap_core::boards::Boards: with get;
    dyn barswap_core::bus::Bus: header write read prefetch_window;
    barswap_core::capacity::Capacity: of;
    barswap_core::check::Checked<barswap_core::sim::Fabric>: new inherited check;
    barswap_core::config::Config: parse load recall group quota board_table;
    barswap_core::inventory::Die: devices bars big_bar has_its_bars driver is_boot_display;
    barswap_core::inventory::Inventory: of die card_of;
    barswap_core::layout::Layout: has_low_companions companion_windows new check_usable machine
        config inventory slots slot_of hindrance is_by_kernel driver_for seats_for
        seats gate_address has_repacked is_swapped swapped_dies managed window fits slot_limit;
    barswap_core::layout::Seat: span;
    barswap_core::live::System: addresses id driver report device_dir machine recall_bar_sizes
        lockdown boot_id;
    barswap_core::machine::Bar: unassigned assigned_range goes_high;
    barswap_core::machine::Device: new assigned_ranges claims;
    barswap_core::machine::Machine: device bar ancestors is_below children root_bus ram_top
        address_limit high_space;
    barswap_core::need::Want: named_dies count;
    barswap_core::need::Need: new;
    barswap_core::pci::Header: ABSENT from_bytes get set class is_bridge decodes set_decodes
        memory_bars bar_is_wide bar_address set_bar_address memory_window set_memory_window
        prefetch_is_wide prefetch_window set_prefetch_window;
    barswap_core::pci::Link: from_rate bandwidth;
    barswap_core::pci::MemoryWindow: new range;
    barswap_core::pci::PciAddress: same_device;
    barswap_core::pci::PciId: name register;
    barswap_core::pci::PrefetchWindow: UNUSED open ready_for range;
    barswap_core::plan::Plan: between apply;
    barswap_core::protocol::Description: of;
    barswap_core::protocol::Fault: for_want_of_the_module is_for_want_of_the_module is;
    barswap_core::protocol::Grant: of;
    barswap_core::protocol::Window: check_bounds;
    barswap_core::report::Missing: explain;
    barswap_core::report::Report: knows;
    barswap_core::scheduler::Lease: is_or_spills dies;
    barswap_core::scheduler::Scheduler: hint next_prefetch abandon_prefetch take_displaced impound
        has_news spill_need new
        layout seating next_lease lease reseat leases queue queued_by request disconnect end
        reinstate report_health next_action next_deadline;
    barswap_core::seating::Seating: new routed idle live routed_seat home route park;
    barswap_core::sim::Description: captured;
    barswap_core::sim::Fabric: new machine decode;
    barswap_core::sim::Figures: parse amend;
    barswap_core::sim::Rig: built_in load describe machine;
    barswap_core::sim::SparseMemory: read write;
    barswap_core::status::Status: of;
    barswap_core::Range: ALL new sized start last end size has covers overlaps intersection join
        rounded_out aligned_blocks;
    barswap_client::Error: is;
    barswap_client::Client: connect status describe acquire prefetch route release join open_window
        open_device read write;
    barswap_client::Die: check_bounds;
    barswap_client::Lease: id dies window advance spill is_recalled check release;
    barswap_client::PinnedBuffer: new;
    barswap_client::Request: card die count raw wait keep linger;
    barswap_client::Session: open connect lease borrow route status;
    barswap_client::Window: size as_ptr read write;
    barswap_doctor::gpus::Gpu: lacks_a_bar;
    barswap_doctor::topo::Relation: code meaning;
    barswap_doctor::topo::Topology: of;
    barswap_memory::KeepFlag: BYTES new put_down pick_up is_idle is_recalled recall take_if_idle
        cancel_recall;
    barswap_memory::Mapping: new as_ptr read write;
    barswap_plan::cost::Estimate: typical_request_s;
    barswap_plan::cost::Stage: new;
    barswap_plan::cost::Workload: new;
    barswap_plan::llama_swap::SwapConfig: new to_yaml;
    barswap_plan::model::Footprint: layers layers_after_host die host tensor_share pipeline_copies
        offload_copies work;
    barswap_plan::model::Memory: total;
    barswap_plan::model::Model: read of_size path name architecture blocks trained_context hidden
        is_moe weights warnings is_exact shares_caches tensor_split_obstacle footprint;
    barswap_plan::plan::Instance: estimate;
    barswap_plan::plan::Part: total_bytes;
    barswap_plan::rig::Rig: route host_route network_route acs_redirects load of with_measured name
        machine knows config hosts ram warnings dies die measured;
    barswap_plan::rig::Route: new time is_peer;
    barswap_plan::settings::CacheType: ALL is_quantised;
    barswap_plan::settings::Settings: new;
    barswap_plan::Planner: new plan plan_together;
}

/// Those with `impl Trait` arguments can only be named in a call.
const _: fn() = || {
    use barswap_client::{Request, Session};
    use barswap_core::protocol::{Fault, FaultKind, RouteKind};
    use barswap_core::scheduler::{self, Scheduler};
    use barswap_core::{Range, live::System, need::Need, seating::Seating};

    let _ = |it: Request| (it.next([0]), Request::dies([0]));
    let _ = |it: &Session| it.prefetch([0]);
    let _ = |it: &Session, from, to, wait| {
        it.copy(from, to, 0, wait, |_| std::ops::ControlFlow::Continue(())).is_ok()
    };
    let _ = || (Fault::standard("", "").with("", 0), FaultKind::Busy.saying(""));
    let _ = || (RouteKind::Peer.because(""), System::at(""));
    let _ = |it: Range| (Range::hull([it]), it.without([it]));
    let _ = |client, holder, need: Need| scheduler::Request::new(client, holder, need);
    let _ = |it: &mut Scheduler, now, id| (it.recalls(now, |_| true), it.update(id, |_| ()));
    let _ = |it: &Seating, layout, need| it.choose(layout, need, |_| true);
};
