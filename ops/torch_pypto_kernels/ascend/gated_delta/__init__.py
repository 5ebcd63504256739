"""Gated DeltaNet: a short causal convolution, then the gated delta rule."""
