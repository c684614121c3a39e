"""The health record on disk. docs/record.md has the format."""
