"""Recognises blocks between hyper-connections, as DeepSeek V4 has them."""
