"""tilecore's backend for Huawei's Ascend A2 and A3 chips: tile programs become PTO C++."""

DLPACK_DEVICE = 12  # kDLExtDev, which torch_npu reports
