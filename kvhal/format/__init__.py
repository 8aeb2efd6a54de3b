"""All that is stored: keys, key spaces and records. docs/record-format.md is the specification."""
