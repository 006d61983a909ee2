"""The speed of every public operation beside a peer. See docs/performance.md."""
