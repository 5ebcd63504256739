"""Multi-head latent attention and the lightning indexer."""
