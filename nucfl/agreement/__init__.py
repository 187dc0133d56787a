"""Whether the sites' columns and labels mean the same. docs/dictionary.md says what is stopped."""
