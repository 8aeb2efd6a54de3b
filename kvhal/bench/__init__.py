"""Measures this machine, for `kvhal bench`. Speeds are ratios to a limit taken in the same run."""
