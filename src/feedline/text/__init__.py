"""Turns text into the ids of a Hugging Face tokenizer."""
