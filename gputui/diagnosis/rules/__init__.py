"""The rules, as pure functions. docs/findings.md says what each one means."""
