//! Fills in the two instructions that the kernel program uses from Linux 6.9 on: a cast, after
//! which it reads the kernel's memory without a helper, and `may_goto`. One object serves older
//! kernels too, so it has placeholders for them.

use borehole_common::settings::{CAST_HELPER, LOOP_MARK};

use super::btf::KernelTypes;

const CALL: u64 = 0x85;
const JUMP_IF_EQUAL: u64 = 0x15;
const MAY_GOTO: u64 = 0xe5;
/// `BPF_PSEUDO_KFUNC_CALL`, in the place of the source register.
const OF_KERNEL_FUNCTION: u64 = 2 << 12;
const REGISTERS: u64 = 0xff00;
const OVER_ONE: u64 = 1 << 16;

#[derive(Clone, Copy)]
pub struct Recent {
    cast: u32,
    /// For `Settings::cast_type`.
    pub cast_type: u32,
}

fn with_constant(instruction: u64, constant: u32) -> u64 {
    instruction | u64::from(constant) << 32
}

impl Recent {
    pub fn find(types: &KernelTypes) -> Option<Self> {
        types.offset("bpf_verifier_state.may_goto_depth").or(types.enum_value("BPF_MAY_GOTO"))?;
        let cast_type = types.struct_id("timespec64")?;
        Some(Self { cast: types.function_id("bpf_rdonly_cast")?, cast_type })
    }

    /// Edits the compiled object, whose instructions lie at multiples of their size.
    pub fn fill_in(self, object: &mut [u64]) {
        for word in object {
            if *word == with_constant(CALL, CAST_HELPER) {
                *word = with_constant(CALL | OF_KERNEL_FUNCTION, self.cast);
            } else if *word & !REGISTERS == with_constant(JUMP_IF_EQUAL | OVER_ONE, LOOP_MARK) {
                *word = MAY_GOTO | OVER_ONE;
            }
        }
    }
}
