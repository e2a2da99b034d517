"""A simulated fleet for scoring diagnosis. It knows physics, and none of the rules' thresholds."""
