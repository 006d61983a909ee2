"""Reading and assigning by slices, masks and lists."""
