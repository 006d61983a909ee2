"""The `mgdense` command, written on the public interface alone."""
