//! What each Xid means, whose fault it is, and what repairs it. The actions follow NVIDIA's catalogue.

use super::RepairAction;
use crate::model::cause::{self, Cause};

/// By this one, the driver says what it wants done.
pub const RECOVERY_ACTION: u32 = 154;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Blame {
    Application,
    Driver,
    Hardware,
}

#[derive(Debug, Clone, Copy)]
pub struct Xid {
    pub meaning: &'static str,
    pub blame: Blame,
    /// Absent for one that leaves the card fit for use.
    pub repair: Option<RepairAction>,
}

/// An unknown one isolates nothing: a driver new enough to have it also names its own repairs.
pub fn describe(code: u32) -> Xid {
    use Blame::{Application, Driver, Hardware};
    const RESET: Option<RepairAction> = Some(RepairAction::Reset);
    const REBOOT: Option<RepairAction> = Some(RepairAction::Reboot);
    let (meaning, blame, repair) = match code {
        8 => ("a program's work stopped making progress", Application, None),
        11 | 25 | 32 | 69 | 80 => ("a bad command stream", Application, None),
        13 => ("an exception in a kernel or shader", Application, None),
        31 => ("an illegal memory access", Application, None),
        37 | 38 | 44 | 66 | 67 => ("a fault in firmware or the driver", Driver, None),
        39..=41 | 70..=72 | 75..=77 | 85 | 126..=135 => ("a copy engine error", Application, None),
        43 => ("a faulting program was stopped", Application, None),
        45 => ("a program was cleared away after an error or a kill", Application, None),
        46 => ("the card stopped processing", Hardware, RESET),
        48 | 171 | 172 => ("a double-bit memory error", Hardware, RESET),
        54 => ("the power cable is not connected", Hardware, REBOOT),
        60 | 68 | 82..=84 | 86 | 88 | 89 | 96..=105 | 139 => {
            ("a video engine error", Application, None)
        }
        62 | 169 => ("a microcontroller halted", Driver, RESET),
        63 => ("bad memory will be set aside at the next reset", Hardware, None),
        64 => ("bad memory could not be set aside", Hardware, RESET),
        74 => ("an NVLink error", Hardware, RESET),
        78 => ("a vGPU failed to start", Driver, None),
        79 => ("the card fell off the bus", Hardware, REBOOT),
        92 => ("many single-bit memory errors", Hardware, None),
        93 => ("the InfoROM is wearing out", Hardware, None),
        94 => ("a memory error that hit one program", Hardware, None),
        95 => ("a memory error that was not contained", Hardware, RESET),
        // NVIDIA says to reset, but one program can cause it on card after card. The driver asks if it must.
        109 => ("a context switch timed out", Driver, None),
        110 => ("a security fault", Hardware, RESET),
        119 | 120 => ("the GSP firmware failed", Driver, RESET),
        121 => ("a chip-to-chip link error", Hardware, None),
        136 => ("a link failed to train", Hardware, RESET),
        137 => ("an NVLink access without the privilege", Application, None),
        140 => ("an unrecovered memory error", Hardware, RESET),
        143 => ("the card failed to start", Hardware, RESET),
        // Their lines say whether they are fatal.
        144..=150 => ("an NVLink error", Hardware, None),
        151 => ("a key rotation error", Driver, REBOOT),
        RECOVERY_ACTION => ("the driver's recovery action changed", Driver, None),
        155 => ("an NVLink software error", Driver, RESET),
        156 => ("a part of the card was retired", Hardware, RESET),
        157 | 160 | 161 => ("a part of the card is to be retired", Hardware, None),
        158 => ("a fatal timeout", Hardware, RESET),
        _ => ("an error that gpuyard does not know", Driver, None),
    };
    Xid { meaning, blame, repair }
}

/// The memory error that the card has confined to the program which met it.
pub const CONTAINED: u32 = 94;

/// The cause of an Xid that isolates.
pub fn cause(code: u32) -> &'static Cause {
    match code {
        79 => &cause::GPU_FALLEN_OFF_BUS,
        48 | 64 | 94 | 95 | 140 | 171 | 172 => &cause::UNCORRECTABLE_ECC,
        119 | 120 => &cause::GSP_FIRMWARE_FAILURE,
        74 | 136 | 144..=150 | 155 => &cause::NVLINK_FAILURE,
        _ => &cause::GPU_FAULT,
    }
}

/// The repair, by NVML's number for the action, which the line of an Xid 154 has too.
pub fn recovery(action: u64) -> Option<RepairAction> {
    match action {
        // None, or one that is the IMEX daemon's business.
        0 | 5 => None,
        // These are reboots of the node, and of the whole system.
        2 | 7 => Some(RepairAction::Reboot),
        // Peer-to-peer traffic must stop, after which the driver says more.
        3 => Some(RepairAction::Wait),
        _ => Some(RepairAction::Reset),
    }
}

/// The NVSwitch errors that are fatal whatever their line says.
pub fn is_fatal_sxid(code: u32) -> bool {
    matches!(code, 10003 | 12020 | 22003 | 22011 | 23001..=23017)
}
