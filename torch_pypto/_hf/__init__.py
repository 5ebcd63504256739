"""The transformers side: patching and the paged cache."""
