"""Finding models, patching them and recording their calls."""
