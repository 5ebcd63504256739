"""The torch.compile backend: retrace, canonicalise, recognise, rewrite."""
