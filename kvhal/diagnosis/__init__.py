"""What `kvhal verify` and `kvhal size` work out. Nothing here loads torch or vLLM."""
