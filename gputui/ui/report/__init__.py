"""The report screen: where the GPU-hours went."""
