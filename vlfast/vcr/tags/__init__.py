"""New tags, and the language tools that find them."""
