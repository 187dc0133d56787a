"""Whether the sites' columns and labels mean the same. docs/checks.md says what is stopped."""
