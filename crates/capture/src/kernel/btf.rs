//! Finds struct members in the kernel's BTF. aya keeps its own parser private, and the published
//! ones are either LGPL or refuse kinds of type that newer kernels add.

use commprobe_abi::Plain;
use commprobe_abi::kernel::{ABSENT, Offsets};

const STRUCT: u32 = 4;
const UNION: u32 = 5;

pub struct Types<'a> {
    /// Each type's record and all that follows it, by its id less one.
    records: Vec<&'a [u8]>,
    strings: &'a [u8],
}

/// The name's offset, the kind, and the number of members.
fn head(record: &[u8]) -> Option<(u32, u32, usize)> {
    let [name, info, _size] = <[u32; 3]>::from_bytes(record)?;
    Some((name, info >> 24 & 0x1f, (info & 0xffff) as usize))
}

impl<'a> Types<'a> {
    pub fn parse(file: &'a [u8]) -> Option<Self> {
        let [magic, header, types_at, types_length, strings_at, _] = <[u32; 6]>::from_bytes(file)?;
        let body = file.get(header as usize..).filter(|_| magic as u16 == 0xeb9f)?;
        let mut rest = body.get(types_at as usize..)?.get(..types_length as usize)?;
        let mut records = Vec::new();
        while let Some((_, kind, members)) = head(rest) {
            let tail = match kind {
                1 | 14 | 17 => 4,
                3 => 12,
                STRUCT | UNION | 15 | 19 => 12 * members,
                6 | 13 => 8 * members,
                2 | 7..=12 | 16 | 18 => 0,
                // New kinds come after the structs.
                _ => break,
            };
            records.push(rest);
            rest = rest.get(12 + tail..)?;
        }
        Some(Self { records, strings: body.get(strings_at as usize..)? })
    }

    fn is_named(&self, offset: u32, name: &str) -> bool {
        let rest =
            self.strings.get(offset as usize..).and_then(|text| text.strip_prefix(name.as_bytes()));
        rest.is_some_and(|rest| rest.first() == Some(&0))
    }

    fn has_name(&self, name: &str) -> bool {
        memchr::memmem::find(self.strings, format!("\0{name}\0").as_bytes()).is_some()
    }

    /// The byte offset of a member, which may lie inside anonymous structs and unions.
    fn member(&self, record: &[u8], name: &str, depth: u32) -> Option<u32> {
        let (.., count) =
            head(record).filter(|head| matches!(head.1, STRUCT | UNION) && depth < 8)?;
        record.get(12..)?.chunks(12).take(count).find_map(|member| {
            let [member_name, type_id, bits] = <[u32; 3]>::from_bytes(member)?;
            let offset = (bits & 0xff_ffff) / 8;
            if member_name != 0 {
                return self.is_named(member_name, name).then_some(offset);
            }
            let inner = self.records.get((type_id as usize).checked_sub(1)?)?;
            Some(offset + self.member(inner, name, depth + 1)?)
        })
    }

    fn offset(&self, structure: &str, member: &str) -> Option<u32> {
        let is_it = |record: &&&[u8]| {
            head(record)
                .is_some_and(|(name, kind, _)| kind == STRUCT && self.is_named(name, structure))
        };
        self.records.iter().filter(is_it).find_map(|record| self.member(record, member, 0))
    }

    /// Absent if the kernel lacks a member that the programs cannot do without.
    pub fn offsets(&self) -> Option<Offsets> {
        let task = |member| self.offset("task_struct", member);
        let group_queue = || Some(task("se")? + self.offset("sched_entity", "cfs_rq")?);
        let syscall =
            self.offset("pt_regs", "orig_ax").or_else(|| self.offset("pt_regs", "syscallno"));
        let device_name = || Some(self.offset("device", "kobj")? + self.offset("kobject", "name")?);
        let device_name = device_name();
        let pci_dev_name = || Some(self.offset("pci_dev", "dev")? + device_name?);
        let optional = |structure, member| self.offset(structure, member).unwrap_or(ABSENT);
        let bus = |member| optional("pci_bus", member);
        Some(Offsets {
            task_pid: task("pid")?,
            task_tgid: task("tgid")?,
            task_comm: task("comm")?,
            task_state: task("__state").or_else(|| task("state"))?,
            task_wake_cpu: task("wake_cpu")?,
            task_cfs_rq: group_queue().unwrap_or(ABSENT),
            cfs_rq_throttle_count: self.offset("cfs_rq", "throttle_count").unwrap_or(ABSENT),
            irqaction_name: self.offset("irqaction", "name").unwrap_or(ABSENT),
            regs_syscall: syscall.unwrap_or(ABSENT),
            task_exit_code: task("exit_code")?,
            task_signal: task("signal")?,
            signal_live: self.offset("signal_struct", "live")?,
            task_cpus_mask: task("cpus_mask")?,
            task_on_cpu: optional("task_struct", "on_cpu"),
            task_nvcsw: task("nvcsw")?,
            task_nivcsw: task("nivcsw")?,
            task_clear_child_tid: task("clear_child_tid")?,
            task_utask: optional("task_struct", "utask"),
            task_stack: match self.has_name("BPF_FUNC_task_pt_regs") {
                true => ABSENT,
                false => task("stack").filter(|_| cfg!(target_arch = "x86_64"))?,
            },
            utask_returns: optional("uprobe_task", "return_instances"),
            return_address: optional("return_instance", "orig_ret_vaddr"),
            device_name: device_name.unwrap_or(ABSENT),
            pci_dev_name: pci_dev_name().unwrap_or(ABSENT),
            pci_bus_self: bus("self"),
            pci_bus_speed: bus("cur_bus_speed"),
            pci_bus_max_speed: bus("max_bus_speed"),
            sock_addresses: optional("sock_common", "skc_addrpair"),
            sock_ports: optional("sock_common", "skc_portpair"),
            sock_family: optional("sock_common", "skc_family"),
            sock_v6_peer: optional("sock_common", "skc_v6_daddr"),
            tcp_write_seq: optional("tcp_sock", "write_seq"),
            tcp_copied_seq: optional("tcp_sock", "copied_seq"),
            tcp_rcv_nxt: optional("tcp_sock", "rcv_nxt"),
            skb_len: optional("sk_buff", "len"),
            skb_data: optional("sk_buff", "data"),
            msg_flags: optional("msghdr", "msg_flags"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_are_found_inside_anonymous_unions() {
        let strings = b"\0outer\0pid\0inner\0";
        let union = [0, UNION << 24 | 1, 4, 11, 0, 32];
        let outer = [1, STRUCT << 24 | 2, 24, 7, 0, 64, 0, 1, 128];
        let length = 4 * (union.len() + outer.len()) as u32;
        let words = [0x0001_eb9f, 24, 0, length, length, 17].into_iter().chain(union).chain(outer);
        let file: Vec<u8> = words.flat_map(u32::to_ne_bytes).chain(*strings).collect();
        let types = Types::parse(&file).unwrap();
        let found = ["pid", "inner", "pi"].map(|member| types.offset("outer", member));
        assert_eq!(found, [Some(8), Some(20), None]);
        assert!(Types::parse(&file[..40]).is_none());
    }
}
