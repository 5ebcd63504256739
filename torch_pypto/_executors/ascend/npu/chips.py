"""The chips that the cost model can price. A card is asked for its own count."""

DEFAULT_CHIP = "Ascend910B2"
CUBE_CORES = {
    f"Ascend910{name}": cores
    for cores, names in ((24, "B1 B2 B2C _9381 _9382 _9391 _9392"), (20, "B3 B4 B4-1 _9362 _9372"))
    for name in names.split()
}
