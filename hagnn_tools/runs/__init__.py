"""Building, saving and using a model."""
