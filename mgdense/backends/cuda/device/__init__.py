"""One GPU's streams, memory and libraries."""
