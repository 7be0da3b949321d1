"""The target `ascend-sim`: Huawei's CPU simulation, and a check of the synchronisation that it ignores."""
