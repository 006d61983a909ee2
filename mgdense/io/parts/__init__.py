"""A folder or glob of files, read as one array whose rows are theirs in turn."""
