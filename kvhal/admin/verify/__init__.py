"""`kvhal verify`: checks that a running vLLM server stores prompts and restores them."""
