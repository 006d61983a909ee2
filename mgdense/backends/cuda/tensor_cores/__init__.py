"""float32 products on float16 tensor cores."""
