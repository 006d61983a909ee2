"""What depends on the file system: paths, versions of files, and safe writes."""
