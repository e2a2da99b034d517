"""The config's sections. `core.config` joins them, and reads the files."""
