"""An array as text and as HTML."""
