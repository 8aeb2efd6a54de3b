"""What ci/bench measures, in the environment that ci/envs/bench.sh builds."""
