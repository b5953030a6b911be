"""Pure functions of embeddings and labels."""
