"""The third pass: turns placed and fused nodes into steps, block by block."""
