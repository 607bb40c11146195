//! Works out the kernel program's settings for the running kernel and architecture.

use borehole_common::settings::{Offsets, Registers, Settings, UringOffsets};
use bytemuck::Zeroable;

use super::btf::KernelTypes;
use crate::{clock::TICK_NANOSECONDS, error::CaptureError};

/// Where `RQF_FLUSH_SEQ` was while it was a macro, which BTF does not record.
const FLUSH_SEQUENCE_BIT_AS_MACRO: u32 = 4;
/// The second of a connection's three times, that of `TCP_CHRONO_RWND_LIMITED`.
const WINDOW_FULL_TIME: u32 = 4;
#[cfg(target_arch = "x86_64")]
const FORK: libc::c_long = libc::SYS_fork;
/// Other architectures have only `clone`.
#[cfg(not(target_arch = "x86_64"))]
const FORK: libc::c_long = libc::SYS_clone;

pub fn settings(types: &KernelTypes, pid_namespace: u32) -> Result<Settings, CaptureError> {
    let missing = |name: &str| CaptureError::OldKernel(format!("its BTF has no {name}"));
    let at = |path: &str| types.offset(path).ok_or_else(|| missing(path));
    let throttling =
        types.offset("task_struct.se.cfs_rq").zip(types.offset("cfs_rq.throttle_count"));
    let (task_run_queue, run_queue_throttle_count) = throttling.unwrap_or_default();
    let offsets = Offsets {
        task_files: at("task_struct.files")?,
        task_fs: at("task_struct.fs")?,
        task_signal: at("task_struct.signal")?,
        task_group_leader: at("task_struct.group_leader")?,
        task_thread_pid: at("task_struct.thread_pid")?,
        task_id: at("task_struct.pid")?,
        task_process_id: at("task_struct.tgid")?,
        task_state: at("task_struct.__state").or(at("task_struct.state"))?,
        task_flags: at("task_struct.flags")?,
        task_name: at("task_struct.comm")?,
        task_memory: at("task_struct.mm")?,
        task_minor_faults: at("task_struct.min_flt")?,
        task_major_faults: at("task_struct.maj_flt")?,
        task_thread_pointer: at("task_struct.thread.fsbase").unwrap_or(0),
        mapping_areas: at("address_space.i_mmap").unwrap_or(0),
        area_in_mapping: at("vm_area_struct.shared.rb").unwrap_or(0),
        area_flags: at("vm_area_struct.vm_flags").or(at("vm_area_struct.flags")).unwrap_or(0),
        area_file: at("vm_area_struct.vm_file").unwrap_or(0),
        area_memory: at("vm_area_struct.vm_mm").unwrap_or(0),
        memory_lock: at("mm_struct.mmap_lock.count").unwrap_or(0),
        memory_executable: at("mm_struct.exe_file").unwrap_or(0),
        task_run_queue,
        run_queue_throttle_count,
        signal_live: at("signal_struct.live")?,
        pid_level: at("pid.level")?,
        pid_numbers: at("pid.numbers")?,
        upid_size: types.size("upid").ok_or_else(|| missing("upid"))?,
        upid_nr: at("upid.nr")?,
        upid_ns: at("upid.ns")?,
        pid_namespace_inum: at("pid_namespace.ns.inum")?,
        files_fdt: at("files_struct.fdt")?,
        fdtable_max_fds: at("fdtable.max_fds")?,
        fdtable_fd: at("fdtable.fd")?,
        file_inode: at("file.f_inode")?,
        file_flags: at("file.f_flags")?,
        file_path: at("file.f_path")?,
        file_position: at("file.f_pos")?,
        file_private_data: at("file.private_data")?,
        fs_root: at("fs_struct.root")?,
        fs_pwd: at("fs_struct.pwd")?,
        path_mnt: at("path.mnt")?,
        path_dentry: at("path.dentry")?,
        inode_mode: at("inode.i_mode")?,
        inode_ino: at("inode.i_ino")?,
        inode_sb: at("inode.i_sb")?,
        super_block_magic: at("super_block.s_magic")?,
        super_block_dev: at("super_block.s_dev")?,
        dentry_parent: at("dentry.d_parent")?,
        dentry_name: at("dentry.d_name.name")?,
        vfsmount_root: at("vfsmount.mnt_root")?,
        mount_mnt: at("mount.mnt")?,
        mount_parent: at("mount.mnt_parent")?,
        mount_mountpoint: at("mount.mnt_mountpoint")?,
        socket_sk: at("socket.sk")?,
        sock_family: at("sock.__sk_common.skc_family")?,
        sock_flags: at("sock.__sk_common.skc_flags")?,
        sock_protocol: at("sock.sk_protocol")?,
        sock_max_ack_backlog: at("sock.sk_max_ack_backlog")?,
        sock_num: at("sock.__sk_common.skc_num")?,
        sock_dport: at("sock.__sk_common.skc_dport")?,
        sock_daddr: at("sock.__sk_common.skc_daddr")?,
        sock_v6_daddr: at("sock.__sk_common.skc_v6_daddr").unwrap_or(0),
        sock_saddr: at("sock.__sk_common.skc_rcv_saddr")?,
        sock_v6_saddr: at("sock.__sk_common.skc_v6_rcv_saddr").unwrap_or(0),
        sock_error: at("sock.sk_err")?,
        sock_socket: at("sock.sk_socket")?,
        socket_file: at("socket.file")?,
        tcp_established: at("tcp_sock.rcvq_space.time").unwrap_or(0),
        tcp_out_of_order: at("tcp_sock.rcv_ooopack").unwrap_or(0),
        tcp_window_full: at("tcp_sock.chrono_stat").map_or(0, |times| times + WINDOW_FULL_TIME),
        tcp_retransmitted: at("tcp_sock.total_retrans")?,
        tcp_copied_seq: at("tcp_sock.copied_seq")?,
        tcp_write_seq: at("tcp_sock.write_seq")?,
        tcp_rcv_nxt: at("tcp_sock.rcv_nxt")?,
        tcp_lrcvtime: at("tcp_sock.inet_conn.icsk_ack.lrcvtime")?,
        tcp_mstamp: at("tcp_sock.tcp_mstamp")?,
        bio_next: at("bio.bi_next")?,
        bio_bdev: at("bio.bi_bdev")?,
        bio_opf: at("bio.bi_opf")?,
        bio_status: at("bio.bi_status")?,
        bio_size: at("bio.bi_iter.bi_size")?,
        bio_private: at("bio.bi_private")?,
        block_device_disk: at("block_device.bd_disk")?,
        gendisk_name: at("gendisk.disk_name")?,
        gendisk_queue: at("gendisk.queue")?,
        request_bio: at("request.bio")?,
        request_flags: at("request.rq_flags")?,
        uring: uring_offsets(types).unwrap_or(Zeroable::zeroed()),
    };
    let registers = if cfg!(target_arch = "aarch64") {
        let first = at("pt_regs.regs")?;
        let x = |number: u32| first + 8 * number;
        Registers {
            arguments: [0, 1, 2, 3].map(x),
            first_argument_kept: at("pt_regs.orig_x0")?,
            call_number: at("pt_regs.syscallno")?,
            instruction: at("pt_regs.pc")?,
            stack_pointer: at("pt_regs.sp")?,
            frame_pointer: x(29),
            goroutine: x(28),
            go_arguments: [0, 1, 2, 3, 4, 5, 6].map(x),
            go_argument_count: 16,
            c_arguments: [0, 1, 2, 3, 4].map(x),
        }
    } else {
        Registers {
            arguments: [
                at("pt_regs.di")?,
                at("pt_regs.si")?,
                at("pt_regs.dx")?,
                at("pt_regs.r10")?,
            ],
            first_argument_kept: at("pt_regs.di")?,
            call_number: at("pt_regs.orig_ax")?,
            instruction: at("pt_regs.ip")?,
            stack_pointer: at("pt_regs.sp")?,
            frame_pointer: at("pt_regs.bp")?,
            goroutine: at("pt_regs.r14")?,
            go_arguments: [
                at("pt_regs.ax")?,
                at("pt_regs.bx")?,
                at("pt_regs.cx")?,
                at("pt_regs.di")?,
                at("pt_regs.si")?,
                at("pt_regs.r8")?,
                at("pt_regs.r9")?,
            ],
            go_argument_count: 9,
            c_arguments: [
                at("pt_regs.di")?,
                at("pt_regs.si")?,
                at("pt_regs.dx")?,
                at("pt_regs.cx")?,
                at("pt_regs.r8")?,
            ],
        }
    };
    let flush_bit = types.enum_value("__RQF_FLUSH_SEQ").unwrap_or(FLUSH_SEQUENCE_BIT_AS_MACRO);
    Ok(Settings {
        offsets,
        registers,
        flush_sequence: 1 << flush_bit,
        tick_nanoseconds: *TICK_NANOSECONDS as u32,
        accept_numbers: [libc::SYS_accept as u32, libc::SYS_accept4 as u32],
        connect_number: libc::SYS_connect as u32,
        close_number: libc::SYS_close as u32,
        fork_numbers: [libc::SYS_clone, libc::SYS_clone3, FORK].map(|number| number as u32),
        pid_namespace,
        announces_every_exec: 0,
        cast_type: 0,
        has_tail_calls: (cfg!(target_arch = "x86_64")
            || types.has_name("bpf_jit_supports_subprog_tailcalls"))
        .into(),
    })
}

fn uring_offsets(types: &KernelTypes) -> Option<UringOffsets> {
    let at = |path| types.offset(path);
    at("io_kiocb.cmd").filter(|offset| *offset == 0)?;
    Some(UringOffsets {
        request_file: at("io_kiocb.file")?,
        request_opcode: at("io_kiocb.opcode")?,
        request_flags: at("io_kiocb.flags")?,
        request_descriptor: at("io_kiocb.cqe.fd")?,
        request_result: at("io_kiocb.cqe.res")?,
        rw_address: at("io_rw.addr")?,
        message_buffer: at("io_sr_msg.buf")?,
        message_flags: at("io_sr_msg.msg_flags")?,
        open_slot: at("io_open.file_slot")?,
        close_descriptor: at("io_close.fd")?,
    })
}

/// This kernel's name for the tracepoint where io_uring takes an operation, if those can be traced.
pub fn uring_submission(types: &KernelTypes) -> Option<&'static str> {
    uring_offsets(types)?;
    ["io_uring_submit_req", "io_uring_submit_sqe"]
        .into_iter()
        .find(|name| types.has_name(&format!("btf_trace_{name}")))
}

/// The mask of `REQ_PREFLUSH` in a bio's operation.
pub fn preflush_mask(types: &KernelTypes) -> u32 {
    types.enum_value("__REQ_PREFLUSH").map_or(0, |bit| 1 << bit)
}
