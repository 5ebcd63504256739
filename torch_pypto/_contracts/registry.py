"""Every op, by name."""

from . import dense, experts, hyper, latent

CONTRACTS = {
    contract.name: contract
    for contract in (
        *dense.CONTRACTS.values(),
        dense.ATTENTION_BLOCK,
        dense.MLP_BLOCK,
        *latent.CONTRACTS,
        *experts.CONTRACTS,
        *hyper.CONTRACTS,
    )
}
