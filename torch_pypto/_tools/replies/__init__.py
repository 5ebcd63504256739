"""What `generate`, `chat` and `serve` share in making a reply."""
