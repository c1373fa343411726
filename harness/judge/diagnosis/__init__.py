"""Put a failed comparison into words, and trace it to a source line."""
