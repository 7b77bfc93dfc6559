"""Runs a stream: reads ahead, sifts in the workers, and cuts the rows into steps."""
