int kvhal_abi_version(void) { return 0; }
