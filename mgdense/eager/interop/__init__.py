"""Arrays from and to other libraries."""
