"""General-purpose helpers: file I/O, logging, text and process state."""
