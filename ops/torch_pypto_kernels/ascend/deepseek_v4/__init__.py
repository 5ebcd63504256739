"""DeepSeek V4: hyper-connections, and attention to a window and to compressed entries."""
