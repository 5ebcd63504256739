"""Multi-head latent attention and the lightning indexer: DeepSeek V3 and V3.2."""
