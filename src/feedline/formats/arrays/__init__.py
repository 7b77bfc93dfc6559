"""Files of arrays and of token ids."""
