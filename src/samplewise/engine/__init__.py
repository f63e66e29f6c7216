"""The trainer, and the rooms behind it. docs/architecture.md has the floor plan."""
