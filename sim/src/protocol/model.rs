//! The cards that can be simulated by name.

use super::MIB;

/// A product, as `nvidia-smi` describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Model {
    /// Its name on a command line.
    pub key: &'static str,
    /// Its name in the driver.
    pub name: &'static str,
    /// Its memory.
    pub bytes: u64,
    /// Its compute capability: 89 for 8.9.
    pub capability: u32,
}

impl Model {
    /// Every model.
    pub const ALL: [Self; 19] = [
        Self::new("t4", "Tesla T4", 15_360, 75),
        Self::new("a10", "NVIDIA A10", 23_028, 86),
        Self::new("a10g", "NVIDIA A10G", 23_028, 86),
        Self::new("l4", "NVIDIA L4", 23_034, 89),
        Self::new("l40s", "NVIDIA L40S", 46_068, 89),
        Self::new("a100-40gb", "NVIDIA A100-SXM4-40GB", 40_960, 80),
        Self::new("a100-80gb", "NVIDIA A100-SXM4-80GB", 81_920, 80),
        Self::new("h100", "NVIDIA H100 80GB HBM3", 81_559, 90),
        Self::new("h200", "NVIDIA H200", 143_771, 90),
        Self::new("b200", "NVIDIA B200", 183_359, 100),
        Self::new("a6000", "NVIDIA RTX A6000", 49_140, 86),
        Self::new("rtx3060", "NVIDIA GeForce RTX 3060", 12_288, 86),
        Self::new("rtx3080", "NVIDIA GeForce RTX 3080", 10_240, 86),
        Self::new("rtx3090", "NVIDIA GeForce RTX 3090", 24_576, 86),
        Self::new("rtx4060", "NVIDIA GeForce RTX 4060", 8188, 89),
        Self::new("rtx4070", "NVIDIA GeForce RTX 4070", 12_282, 89),
        Self::new("rtx4080", "NVIDIA GeForce RTX 4080", 16_376, 89),
        Self::new("rtx4090", "NVIDIA GeForce RTX 4090", 24_564, 89),
        Self::new("rtx5090", "NVIDIA GeForce RTX 5090", 32_607, 120),
    ];

    const fn new(key: &'static str, name: &'static str, mebibytes: u64, capability: u32) -> Self {
        Self {
            key,
            name,
            bytes: mebibytes * MIB,
            capability,
        }
    }

    /// The one with this key, in any case.
    pub fn find(key: &str) -> Option<Self> {
        (Self::ALL.into_iter()).find(|model| model.key.eq_ignore_ascii_case(key))
    }
}
