"""Where the GPU-hours went: how each is counted, the sums for a period, and the report."""
